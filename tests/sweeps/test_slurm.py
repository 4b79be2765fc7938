"""The follow-up job and the epilog, on a real cluster. A fixture runs many jobs at once; tests judge what they left."""

import json
import shutil
import subprocess

import pytest

from tests.support import run_cli
from tests.sweeps.cluster import PATH, UID, USER, running_cluster
from tests.training_runs import RAW_FLAGS, REPOSITORY, Run

# A step is finished by its job, so a sweep that came too early would find nothing to convert.
SAVE = 'sleep 1; for step in ./*/checkpoint-1; do echo {} >"$step/trainer_state.json"; done'
ENDINGS = {"COMPLETED": "true", "FAILED": "exit 7", "CANCELLED": "sleep 600"}
OVER = (*ENDINGS, "TIMEOUT")
ODD_NAME = "-r $(touch ran); `touch ran` '\""
SETTINGS = f"""
ZERO2HF={{root}}/zero2hf
OPTIONS='{" ".join(RAW_FLAGS)}'
LOG={{root}}/epilog.log
SLURM_CONF={{root}}/slurm.conf
"""
SUDOERS = "slurm ALL=(ALL,!#0) NOPASSWD: {root}/zero2hf-epilog --as-owner *\n"


class Trainings:
    def __init__(self, cluster, corpus_root):
        self.cluster, self.corpus_root, self.runs, self.ids = cluster, corpus_root, {}, {}

    def start(self, name, *options, first="true", run_name="run", uid=UID):
        folder = self.cluster.folder(name)
        self.runs[name] = Run(self.corpus_root, folder / run_name).save(1, finished=False)
        script = f"{first}; {SAVE}; {ENDINGS.get(name, 'true')}"
        self.ids[name] = self.cluster.submit(script, "-N2", *options, cwd=self.cluster.hand_over(folder), uid=uid)

    def cancel(self):
        self.cluster.wait_until((self.runs["CANCELLED"].step(1) / "trainer_state.json").exists)
        self.cluster.run("scancel", self.ids["CANCELLED"])

    def followers(self, name):
        folder = str(self.runs[name].folder.parent)
        return [job for job in self.cluster.jobs().values() if job["folder"] == folder and job["id"] != self.ids[name]]

    def wait(self, *names):
        self.cluster.wait_until(lambda: all(map(self.followers, names)))
        self.cluster.wait_until(lambda: all(job["state"] in OVER for job in self.cluster.jobs().values()))

    def assert_converted(self, name):
        run = self.runs[name]
        logs = [path.read_text() for path in run.folder.parent.glob("*.out")]
        found = [(job["state"], job["user"], job["nodes"]) for job in self.followers(name)]
        assert found == [("COMPLETED", USER, "1")], logs
        assert self.cluster.jobs()[self.ids[name]]["state"] == (name if name in ENDINGS else "COMPLETED")
        assert {path.lstat().st_uid for path in run.folder.parent.rglob("*")} == {UID}
        run.assert_exported(1)


@pytest.fixture(scope="module")
def followed(corpus_root):
    with running_cluster() as cluster:
        trainings = Trainings(cluster, corpus_root)
        submit = (cluster.zero2hf, "slurm", "submit", "run", *RAW_FLAGS)
        for ending in ("FAILED", "CANCELLED"):  # these submit their own
            trainings.start(ending, "-n4", first=" ".join(map(str, submit)))
        trainings.start("COMPLETED", "--hold")
        # Alone, a dependency that is met already would let the sweep start before training.
        met = f"--dependency=after:{trainings.ids['FAILED']}"
        options = (
            "--after",
            trainings.ids["COMPLETED"] + ";test",
            met,
            "-J",
            "two words",
            "--mem-per-cpu=1G",
            "--json",
        )
        answer = cluster.run(*submit, *options, cwd=trainings.runs["COMPLETED"].folder.parent).stdout
        cluster.wait_until(lambda: trainings.followers("FAILED"))
        assert cluster.jobs()[json.loads(answer)["job_id"]]["state"] == "PENDING"
        cluster.run("scontrol", "release", trainings.ids["COMPLETED"])
        trainings.cancel()
        trainings.wait(*ENDINGS)
        yield trainings, json.loads(answer)


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_follow_up_job_converts(followed, ending):
    followed[0].assert_converted(ending)


def test_other_options_reach_sbatch(followed):
    trainings, answer = followed
    assert trainings.cluster.jobs()[answer["job_id"]]["name"] == "two words"


def test_the_job_waits_for_the_users_dependency_too_and_converts_a_final_model(followed, corpus_root):
    cluster = followed[0].cluster
    run = Run(corpus_root, cluster.folder("final") / "run")
    run.save_final(3)
    folder = cluster.hand_over(run.folder.parent)
    training, other = (cluster.submit("true", *options, cwd=folder) for options in ((), ("--hold",)))
    words = ("slurm", "submit", "run", "--after", f"{training};test", "-d", f"afterok:{other}", "--json", *RAW_FLAGS)
    job = json.loads(cluster.run(cluster.zero2hf, *words, cwd=folder).stdout)["job_id"]
    cluster.wait_until(lambda: cluster.jobs()[training]["state"] == "COMPLETED")
    assert f"afterok:{other}(unfulfilled)" in cluster.run("squeue", "-h", "-j", job, "-o", "%E").stdout
    cluster.run("scontrol", "release", other)
    cluster.wait_until(lambda: cluster.jobs()[job]["state"] in OVER)
    assert cluster.jobs()[job]["state"] == "COMPLETED"
    run.assert_exported(3, run.folder / "hf/global_step3")


def test_a_refusal_by_sbatch_is_an_error(followed):
    cluster = followed[0].cluster
    done = cluster.run(cluster.zero2hf, "slurm", "submit", "run", "--partition=absent", check=False)
    assert done.returncode == 1 and "sbatch queued no job" in done.stderr and "absent" in done.stderr


def test_sbatch_takes_the_printed_script(followed):
    cluster = followed[0].cluster
    folder = cluster.folder("printed")
    options = ("--print", "--hold", "-J", "it's held", "--output", "a b/{step}")
    (folder / "job").write_text(cluster.run(cluster.zero2hf, "slurm", "submit", "run", *options, cwd=folder).stdout)
    job = cluster.run("sbatch", "--parsable", "job", cwd=folder).stdout.strip()
    assert (cluster.jobs()[job]["name"], cluster.jobs()[job]["state"]) == ("it's held", "PENDING")


def test_sweeps_on_two_nodes_share_a_run_that_is_someone_elses(followed, corpus_root):
    cluster = followed[0].cluster
    run, output = Run(corpus_root, cluster.root / "run").save(1, 2), cluster.folder("mine")
    sweep = (cluster.zero2hf, "sweep", run.folder, f"--output={output}/{{step}}", "--json", *RAW_FLAGS)
    reports = [json.loads(line) for line in cluster.run("srun", "-N2", "-n2", *sweep).stdout.splitlines()]
    found = sorted((step["step"], step["status"]) for report in reports for step in report["steps"])
    assert found == [(number, status) for number in (1, 2) for status in ("already converted", "converted")]
    run.assert_exported(2, output / "2")


@pytest.fixture(scope="module", params=["Epilog", "EpilogSlurmctld"])
def with_epilog(request, corpus_root):
    etc = {"default/zero2hf-epilog": SETTINGS}
    if request.param == "EpilogSlurmctld":
        if not shutil.which("sudo", path=PATH):
            pytest.skip("sudo is not installed")
        etc["sudoers.d/zero2hf"] = SUDOERS
    with running_cluster(f"{request.param}={{root}}/zero2hf-epilog", etc) as cluster:
        trainings = Trainings(cluster, corpus_root)
        trainings.start("unasked", "--comment=run")
        trainings.start("root", "--comment=zero2hf:run", uid=0)
        trainings.start("odd", f"--comment=zero2hf:{ODD_NAME}", run_name=ODD_NAME)
        for ending in ENDINGS:
            trainings.start(ending, "--comment=zero2hf:run")
        trainings.start("requeued", "--comment=zero2hf:run", first='[ -n "$SLURM_RESTART_COUNT" ] || sleep 600')
        requeued = trainings.ids["requeued"]
        cluster.wait_until((trainings.runs["requeued"].folder.parent / f"slurm-{requeued}.out").exists)
        cluster.run("scontrol", "requeue", requeued)
        trainings.cancel()
        cluster.wait_until(lambda: trainings.followers("requeued") and cluster.jobs()[requeued]["state"] == "PENDING")
        cluster.run("scontrol", "update", f"JobId={requeued}", "StartTime=now", uid=0)
        trainings.wait("odd", "requeued", *ENDINGS)
        yield trainings


@pytest.mark.parametrize("name", [*ENDINGS, "requeued"])
def test_the_epilog_converts_once_as_the_owner(with_epilog, name):
    with_epilog.assert_converted(name)


def test_the_epilog_takes_the_comment_as_a_name(with_epilog):
    with_epilog.assert_converted("odd")
    assert not list(with_epilog.cluster.root.rglob("ran"))


def test_the_epilog_leaves_other_jobs_and_the_nodes_alone(with_epilog):
    assert with_epilog.followers("unasked") == with_epilog.followers("root") == []
    assert f"job {with_epilog.ids['root']}: Not converted" in (with_epilog.cluster.root / "epilog.log").read_text()
    assert with_epilog.cluster.run("sinfo", "--noheader", "--list-reasons").stdout == ""


def test_the_epilog_returns_0_without_waiting_for_work_that_fails(with_epilog):
    cluster = with_epilog.cluster
    log = cluster.root / "epilog.log"
    job = [f"SLURM_JOB_{name}" for name in ("ID=999", f"UID={UID}", f"GID={UID}", "WORK_DIR=/absent")]
    cluster.run("env", "-i", *job, "SLURM_JOB_COMMENT=zero2hf:run", cluster.root / "zero2hf-epilog", uid=0)
    cluster.wait_until(lambda: "job 999: No conversion was queued" in log.read_text())


def test_the_epilog_needs_no_environment():
    assert subprocess.run([REPOSITORY / "bin/zero2hf-epilog"], env={}).returncode == 0


def test_print_shows_a_job_that_follows_this_one(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_JOB_ID", "12")
    arguments = ("--then", "echo {output}", "--import", "mine", "--time", "10", "--strip", "--print")
    status, script, _ = run_cli(capsys, "slurm", "submit", tmp_path, *arguments)
    assert status == 0 and "#SBATCH --dependency=afterany:12 --time 10\n" in script
    assert script.endswith(f" sweep {tmp_path} --strip '--then=echo {{output}}' --import=mine\n")


@pytest.mark.parametrize("spelling", ["-d afterok:7", "-dafterok:7", "--dependency afterok:7", "--depend=afterok:7"])
def test_the_users_dependency_is_added_to_ours(capsys, spelling):
    script = run_cli(capsys, "slurm", "submit", "run", "--print", "--after=12", *spelling.split())[1]
    assert script.count("afterok") == 1 and "#SBATCH --dependency=afterany:12,afterok:7\n" in script


def test_a_job_on_another_cluster_is_followed_there(capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")  # no scontrol tells that there is only one
    script = run_cli(capsys, "slurm", "submit", "run", "--print", "--after=12;c1")[1]
    assert "#SBATCH --dependency=afterany:12 --clusters=c1\n" in script


@pytest.mark.parametrize(
    "wrong",
    ["--after=soon", "--output=hdfs://node/{step}", "--dtype=int4", "--output=one", "--last=0", "second", "-Ja\nb"],
)
def test_wrong_usage_is_refused_at_submission(capsys, wrong):
    assert run_cli(capsys, "slurm", "submit", "run", "--print", wrong)[0] == 2
