import os
import resource
import signal
import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed as dist

from support.checkpoints import assert_same, read_tensors, sample_tensors, write_tensors
from support.ranks import run_ranks
from truezero.checkpoint import folder, series, tensor_file, writer
from truezero.errors import CheckpointError


def names(path):
    return sorted(os.listdir(path))


def test_overwriting_a_tag_leaves_only_the_new_files_and_the_users(tmp_path):
    def main():
        write_tensors(tmp_path, "a", sample_tensors(1))
        (tmp_path / "a" / "rank_notes.txt").touch()
        write_tensors(tmp_path, "a", sample_tensors(2))
        write_tensors(tmp_path, "b", sample_tensors(3), save_latest=False)

    run_ranks(main)
    assert_same(read_tensors(tmp_path), sample_tensors(2))
    assert [name[:9] for name in names(tmp_path / "a")] == ["manifest.", "rank00000", "rank00001", "rank_note"]


def test_data_reaches_the_disk_before_the_manifest_and_the_manifest_before_latest(tmp_path):
    def main():
        events, fsync, replace = [], os.fsync, os.replace
        os.fsync = lambda fd: (events.append("sync " + os.path.basename(os.readlink(f"/dev/fd/{fd}"))[:9]), fsync(fd))
        os.replace = lambda old, new: (events.append(f"name {new.name[:9]}"), replace(old, new))
        write_tensors(tmp_path / "root", "tag", sample_tensors(1))
        return events

    assert run_ranks(main, 1)[0] == [
        *("sync root", f"sync {tmp_path.name[:9]}", "sync rank00000", "sync tag"),
        *("sync .manifest", "name manifest.", "sync tag", "sync .latest.p", "name latest", "sync root"),
    ]


def limit_file_size(size):
    """The kernel then refuses writes in mid-file, as it does on a full disk."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


@pytest.mark.parametrize("background", [False, True])
def test_a_full_disk_on_any_rank_fails_everywhere_and_keeps_the_old_checkpoint(tmp_path, background):
    def main():
        write_tensors(tmp_path, "a", sample_tensors(1))
        before = names(tmp_path / "a")
        for victim in range(2):
            limit_file_size(100_000 if dist.get_rank() == victim else resource.RLIM_INFINITY)
            with pytest.raises(CheckpointError, match=f"rank {victim}: Cannot write .*rank0000{victim}.*too large"):
                write_tensors(tmp_path, "a", sample_tensors(2, width=10_000), background=background)
                write_tensors(tmp_path, "next", sample_tensors(3))
            dist.barrier()
            assert names(tmp_path / "a") == before
            assert_same(read_tensors(tmp_path), sample_tensors(1))
            dist.barrier()
        limit_file_size(resource.RLIM_INFINITY)
        write_tensors(tmp_path, "a", sample_tensors(4))

    run_ranks(main)
    assert_same(read_tensors(tmp_path), sample_tensors(4))


def test_a_disk_that_fills_up_at_the_manifest_keeps_the_old_checkpoint(tmp_path):
    def main():
        write_tensors(tmp_path, "a", sample_tensors(1))
        before = names(tmp_path / "a")
        limit_file_size((tmp_path / "a" / "manifest.json").stat().st_size - 50)
        with pytest.raises(CheckpointError, match=r"Cannot write .*manifest\.json"):
            write_tensors(tmp_path, "a", sample_tensors(2, width=1) | {"weight/" + "x" * 40: torch.ones(3)})
        assert names(tmp_path / "a") == before

    run_ranks(main, 3)
    assert_same(read_tensors(tmp_path), sample_tensors(1))


def test_a_read_only_folder_is_refused_and_still_loads(tmp_path):
    def main():
        write_tensors(tmp_path, "a", sample_tensors(1))
        for path in (tmp_path / "a", tmp_path):
            path.chmod(0o555)
        if os.geteuid() == 0:
            os.seteuid(65534)  # permissions do not bind root
        for tag in ("a", "b"):
            with pytest.raises(CheckpointError, match=f"Cannot save to .*{tag}: Permission denied"):
                write_tensors(tmp_path, tag, sample_tensors(2))
        os.seteuid(os.getuid())

    run_ranks(main)
    assert_same(read_tensors(tmp_path), sample_tensors(1))


def test_ranks_that_do_not_share_the_folder_are_refused(tmp_path):
    def main():
        with pytest.raises(CheckpointError, match=r"ranks \[1\].*use_node_local_storage"):
            write_tensors(tmp_path / f"node{dist.get_rank()}", "a", sample_tensors(1))

    run_ranks(main)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_rank_that_is_interrupted_after_writing_leaves_its_file_for_the_commit(tmp_path):
    def main():
        together = writer.together

        def interrupted(label, work):
            together(label, work)
            raise KeyboardInterrupt

        if dist.get_rank() == 0:
            return write_tensors(tmp_path, "a", sample_tensors(1))
        writer.together = interrupted
        with pytest.raises(KeyboardInterrupt):
            write_tensors(tmp_path, "a", sample_tensors(1))
        return writer.on_first_rank("committing a checkpoint", print)

    run_ranks(main)
    assert_same(read_tensors(tmp_path), sample_tensors(1))


def test_two_jobs_cannot_save_one_tag_at_once(tmp_path):
    def main():
        release = folder.lock(tmp_path)
        with pytest.raises(CheckpointError, match="Another job"):
            write_tensors(tmp_path.parent, tmp_path.name, sample_tensors(1), save_latest=False)
        release()

    run_ranks(main, 1)


def test_a_background_save_holds_the_values_of_the_moment_it_was_called(tmp_path):
    def main():
        gate, write = threading.Event(), tensor_file.TensorFile.write
        tensor_file.TensorFile.write = lambda file, data: (gate.wait(), write(file, data))
        tensors = sample_tensors(1)
        write_tensors(tmp_path, "a", tensors, background=True)
        tensors["weight/matrix"].zero_()
        assert not (tmp_path / "latest").exists()
        gate.set()
        writer.finish_background_save()
        assert_same(read_tensors(tmp_path), sample_tensors(1))

    run_ranks(main)


def test_a_background_save_commits_with_no_further_call(tmp_path):
    def main():
        write_tensors(tmp_path, "a", sample_tensors(1), background=True)
        writer._fail_at_exit()

    run_ranks(main)
    assert_same(read_tensors(tmp_path), sample_tensors(1))


def test_a_failed_background_save_fails_the_process_at_exit(tmp_path, capfd):
    def main():
        limit_file_size(100_000 if dist.get_rank() == 1 else resource.RLIM_INFINITY)
        write_tensors(tmp_path, "a", sample_tensors(1, width=10_000), background=True)
        statuses, exit_now = [], os._exit
        os._exit = statuses.append
        writer._fail_at_exit()
        os._exit = exit_now
        return statuses

    assert run_ranks(main) == [[1], [1]]
    assert "was not saved" in capfd.readouterr().err
    assert not (tmp_path / "latest").exists()


ENDS_WHILE_SAVING = """
import resource, signal, sys, torch, truezero
config = {"train_batch_size": 1, "checkpoint": {"async_save": True}}
engine = truezero.initialize(model=torch.nn.Linear(4000, 4000), config=config)[0]
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]), resource.RLIM_INFINITY))
engine.save_checkpoint(sys.argv[1])
"""


@pytest.mark.slow
@pytest.mark.parametrize(("room", "status"), [(10**9, 0), (3 * 10**7, 1)])
def test_a_script_that_ends_during_a_background_save_finishes_it_or_fails(tmp_path, room, status):
    result = subprocess.run([sys.executable, "-c", ENDS_WHILE_SAVING, tmp_path, str(room)], capture_output=True)
    assert result.returncode == status and b"Exception ignored" not in result.stderr, result.stderr
    if status:
        assert b"File too large" in result.stderr and not (tmp_path / "latest").exists()
    else:
        assert read_tensors(tmp_path)["weight/weight"].shape == (4000, 4000)


def test_keep_last_removes_only_older_checkpoints_of_the_same_series(tmp_path):
    def main():
        history = series.SaveHistory()
        for tag in ("pytorch_model_1", "pytorch_model_2"):  # two engines
            write_tensors(tmp_path, tag, sample_tensors(1), keep_last=1)
        for tag in ("best", "step8", "step9"):
            write_tensors(tmp_path, tag, sample_tensors(1), history=history)
        (tmp_path / "step9" / "notes.txt").touch()
        (tmp_path / "step7").mkdir()
        (tmp_path / "step7" / "rank00000-0123456789ab.safetensors").touch()  # left by a save that was killed
        for tag in ("step10", "step11", "step12"):
            write_tensors(tmp_path, tag, sample_tensors(2), keep_last=2, history=history, save_latest=tag == "step10")

    run_ranks(main, 1)
    assert folder.tags_in(tmp_path) == ["best", "pytorch_model_1", "pytorch_model_2", "step10", "step11", "step12"]
    assert names(tmp_path / "step9") == ["notes.txt"]
    assert not (tmp_path / "step7").exists() and not (tmp_path / "step8").exists()
