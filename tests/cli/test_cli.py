import json
import shlex
import sys

import filelock
import peft
import pytest
import transformers

from tests.support import assert_same, edit_torch_file, run_cli, tensors_in
from zero2hf.cli.parser import COMMANDS, parse
from zero2hf.options import RECORDS, declared


@pytest.mark.parametrize("command", [[], ["convert"]])
def test_m4s_command_line(case, out, capsys, command):
    case = case("m4-z3-lora")
    status, printed, said = run_cli(capsys, *command, case.checkpoint, "--num_proc", 48, out)
    assert status == 0 and str(out) in printed and "Writing" in said
    scope = {"peft": peft, "transformers": transformers}
    exec(printed.splitlines()[-1].strip(), scope)
    assert isinstance(scope["model"], peft.PeftModel)
    assert "Already converted" in run_cli(capsys, case.checkpoint, out)[1]


def test_other_spellings(case, out, capsys):
    case = case("z3-exclude-frozen")
    words = ["--hf_dir", case.base, "--max_shard_size", "8kb", "--dtype", "torch.float32", "--safe_serialization"]
    assert run_cli(capsys, case.checkpoint, out, "-t", "global_step3", *words, "--quiet") == (0, "", "")
    assert_same(tensors_in(out), case.expected("model"))
    assert (out / "model.safetensors.index.json").exists()


def test_json_is_one_object_on_success_and_on_failure(case, out, capsys):
    case = case("trainer-z3")
    status, printed, _ = run_cli(capsys, case.checkpoint, out, "--json")
    assert (status, json.loads(printed)["model_dir"]) == (0, str(out))
    status, printed, _ = run_cli(capsys, case.root / "nothing", "--json")
    assert status == 1 and "nothing" in json.loads(printed)["error"]


def test_exit_statuses_and_one_line_errors(case, out, capsys):
    case = case("z2-bf16-w2")
    status, printed, said = run_cli(capsys, case.checkpoint, out)
    assert (status, printed, len(said.splitlines())) == (1, "", 1) and said.startswith("error: ")
    assert run_cli(capsys)[0] == run_cli(capsys, case.checkpoint, "--dtype", "int4")[0] == 2
    assert run_cli(capsys, case.checkpoint, "--tag", "../x")[0] == run_cli(capsys, "strip", case.checkpoint)[0] == 2
    out.mkdir()
    with filelock.FileLock(out / ".zero2hf.lock"):
        assert run_cli(capsys, case.checkpoint, out, "--raw")[0] == 75
    with pytest.raises(Exception, match=r"config\.json"):
        run_cli(capsys, case.checkpoint, out, "--debug")


def test_a_bar_on_a_terminal_and_plain_lines_elsewhere(case, out, capsys, monkeypatch):
    case = case("z2-bf16-w2")
    monkeypatch.setattr("zero2hf.engine.progress.SECONDS_BETWEEN_LINES", 0)
    said = run_cli(capsys, case.checkpoint, out, "--raw")[2]
    assert "\r" not in said and "B/s" in said and "s left" in said
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda self: True, raising=False)
    said = run_cli(capsys, case.checkpoint, out, "--raw", "--force")[2]
    assert "\r" in said and "100%" in said and "B/s" in said


@pytest.mark.parametrize(
    "words", [["inspect", "--tensors"], ["convert", "--config"], ["convert", "--dry-run", "--config"]]
)
def test_control_characters_in_names_do_not_reach_the_terminal(case, capsys, words):
    case = case("z0-fp32")
    name = "head\x1b]0;title\x07\r\x9b.weight"
    edit_torch_file(
        case.file("mp_rank*"), lambda state: state["module"].update({name: state["module"]["model.norm.weight"] + 1})
    )
    _, printed, said = run_cli(capsys, words[0], case.checkpoint, *words[1:], *[case.base] * (words[-1] == "--config"))
    assert "head\\x1b" in printed and (printed + said).replace("\n", "").isprintable()


def test_without_arguments_it_lists_the_commands(capsys):
    status, printed, _ = run_cli(capsys)
    assert status == 2 and all(f"\n  {name} " in printed for name in COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_that_parse_and_a_default_for_each_value(capsys, name):
    status, printed, _ = run_cli(capsys, name, "--help")
    assert status == 0 and "\ngeneral:" in printed
    examples = printed.partition("\nexamples:\n")[2].splitlines()
    assert examples
    for example in examples:
        words = shlex.split(example.partition("&&")[0], comments=True)[1:]
        parse(name, words[name != "convert" :])
    for record in RECORDS:
        for option_name, option in declared(record, name):
            assert option.shown or "action" in option.argparse, option_name


def test_a_sweep_prints_each_step_once(run, capsys):
    _, printed, said = run_cli(capsys, "sweep", run.save(1, 2).folder, "--raw")
    assert [(printed + said).count(f"{run.step(number)}/") for number in (1, 2)] == [1, 1]
