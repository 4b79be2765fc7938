"""`--distributed` under the real `srun`, where each node has only its own ranks."""

import zero2hf
from tests.nodes import ON_THIS_NODE, scatter
from tests.sweeps.cluster import running_cluster


def test_two_nodes_write_what_one_process_does(case, out):
    case = case("trainer-z3")
    zero2hf.convert(case.checkpoint, out, max_shard_size="4KB")
    with running_cluster() as cluster:
        folder = cluster.folder("job")
        scatter(case.checkpoint, folder, 2)
        task = f"cd node$SLURM_NODEID && exec {cluster.zero2hf} {ON_THIS_NODE} {folder}/out --max-shard-size 4KB"
        srun = ["srun", "-N2", "-n2", "sh", "-c"]
        options = {"cwd": cluster.hand_over(folder), "GLOO_SOCKET_IFNAME": "lo"}

        alone = cluster.run(*srun, f"{task} --raw", check=False, **options)
        assert alone.returncode == 1 and "lacks rank 1 of 2" in alone.stderr
        assert cluster.run(*srun, f"{task} --distributed", **options).stdout.count("Converted") == 1
        written = {path.name: path.read_bytes() for path in (folder / "out").iterdir() if path.name != "zero2hf.json"}
    assert len(written) > 4 and written == {name: (out / name).read_bytes() for name in written}
    assert written.keys() == {path.name for path in out.iterdir()} - {"zero2hf.json"}
