"""The training side of the live tests. It patches DeepSpeed and accelerate, so pytest never imports it.

Each scenario runs on two CPU ranks in a folder of its own. It leaves its checkpoint there, the model
it started from in `base/`, and the trained model's weights and logits in `live.pt`.
"""
