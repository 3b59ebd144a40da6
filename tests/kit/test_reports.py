"""What the user sees when a test does not pass."""

import os


def test_the_first_failure_leads_with_its_diff_and_the_rest_is_folded(run_tests):
    result = run_tests("""
        @plain
        def test_it(cluster):
            if cluster.rank == 1:
                assert {"a": 1, "b": 2} == {"a": 1, "b": 3}
            if cluster.rank == 2:
                threading.Event().wait()
            cluster.barrier()
        """)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        [
            "rank 1 failed: AssertionError: assert {'a': 1, 'b': 2} ==*",
            '>*assert {"a": 1, "b": 2} == {"a": 1, "b": 3}',
            "E*{'b': 2} != {'b': 3}",
            "As a result:",
            "  rank 0 stopped: it was waiting for the other ranks",
            "  rank 2 stopped: it was still running when the test was ended",
            "FAILED test_it.py::test_it* - Failed: rank 1 failed: AssertionError*",
        ]
    )


def test_identical_failures_are_merged_and_different_ones_are_not(run_tests):
    result = run_tests("""
        @plain
        def test_it(cluster):
            raise ValueError("odd" if cluster.rank % 2 else "even")
        """)
    result.stdout.fnmatch_lines(["ranks 0, 2 failed: ValueError: even"])
    result.stdout.fnmatch_lines(["rank 1 failed: ValueError: odd"])
    # Where CI is set, pytest's summary repeats each report in full.
    report = result.stdout.str().partition("short test summary")[0]
    assert report.count("E       ValueError: even") == 1


def test_a_crash_names_its_signal_and_keeps_each_ranks_output(run_tests):
    result = run_tests("""
        import logging

        @plain
        def test_segfault(cluster):
            print("hello from", cluster.rank)
            os.write(2, b"from C\\n")
            logging.warning("logged by %d", cluster.rank)
            cluster.barrier()
            if cluster.rank == 2:
                signal.raise_signal(signal.SIGSEGV)

        @plain
        def test_exit(cluster):
            if cluster.rank == 1:
                os._exit(0)

        @plain
        def test_the_next_is_unharmed():
            pass
        """)
    result.assert_outcomes(failed=2, passed=1)
    result.stdout.fnmatch_lines(
        [
            "rank 2 crashed: killed by SIGSEGV (Segmentation fault)",
            '*test_it.py", line * in test_segfault',
            "*Captured stdout call, rank 0*",
            "hello from 0",
            "*Captured stdout call, rank 2*",
            "hello from 2",
            "*Captured stderr call, rank 2*",
            "from C",
            "*Captured log call, rank 2*",
            "WARNING*logged by 2",
            "rank 1 crashed: exited with code 0 before the test ended",
        ]
    )


def test_a_hang_shows_every_rank_even_a_frozen_one_or_one_holding_the_gil(run_tests):
    result = run_tests("""
        import ctypes

        def hold_the_gil():
            ctypes.PyDLL(None).system(b"sleep 600")

        @dist_init(setup_rpc=False, timeout=3)
        def test_it(cluster):
            if cluster.rank == 0:
                cluster.freeze(3)
                cluster.barrier()
            if cluster.rank == 1:
                hold_the_gil()
            cluster.wait("never")
        """)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        [
            "the test hung: it timed out after 3 s",
            "rank 0 waits at cluster.barrier()",
            "rank 1 is running",
            "rank 2 waits for the flag 'never'",
            "rank 3 is frozen",
            "Stacks of rank 0:",
            "    cluster.barrier()",
            "Stacks of rank 1:",
            "* in hold_the_gil",
            "Stacks of rank 2:",
            '    cluster.wait("never")',
        ]
    )


def test_leaked_threads_and_processes_fail_the_test_that_leaked_them(run_tests):
    result = run_tests(
        """
        def linger():
            time.sleep(600)

        @plain
        def test_thread(cluster):
            if cluster.rank == 1:
                threading.Thread(target=linger, name="lingerer").start()

        @plain
        def test_process(cluster):
            if cluster.rank == 2:
                subprocess.Popen(["sleep", "600"])

        @dist_init(setup_rpc=False, check_leaks=False)
        def test_allowed():
            threading.Thread(target=linger).start()
        """,
        "-o",
        "rpctest_leak_timeout=0.5",
    )
    result.assert_outcomes(failed=2, passed=1)
    result.stdout.fnmatch_lines(
        [
            "rank 1 failed in teardown: leaked the thread lingerer",
            "*in linger",
            "rank 2 failed in teardown: leaked the child process *: sleep 600",
        ]
    )


def test_reports_about_rpc(run_tests):
    result = run_tests(
        """
        KEPT = []

        def never_answer():
            threading.Event().wait()

        @dist_init(world_size=2, timeout=3)
        def test_hang(cluster):
            if cluster.rank == 0:
                cluster.rpc.rpc_sync("worker1", never_answer)

        @dist_init(world_size=2)
        def test_crash(cluster):
            if cluster.rank == 0:
                cluster.rpc.rpc_sync("worker1", os.abort)

        @dist_init(world_size=2)
        def test_rref(cluster):
            if cluster.rank == 0:
                KEPT.append(cluster.rpc.remote("worker1", int))
                KEPT[0].to_here()

        @dist_init(world_size=2)
        def test_context(cluster):
            if cluster.rank == 1:
                KEPT.append(cluster.autograd.context())
                KEPT[0].__enter__()

        @dist_init(world_size=2, setup_rpc=False, setup_process_group=True)
        def test_collective(cluster):
            import torch

            assert cluster.rank == 0
            torch.distributed.barrier()
        """,
        "-o",
        "rpctest_leak_timeout=0.5",
        "--rpc-chaos=7",
    )
    result.assert_outcomes(failed=5)
    result.stdout.fnmatch_lines(
        [
            "rank 0 waits for worker1 to run *never_answer (* s so far)",
            "rank 1 runs *never_answer for worker0 (* s so far)",
            "Stacks of rank 1:",
            "*in never_answer",
            "rank 1 crashed: killed by SIGABRT (Aborted)",
            "As a result:",
            "  rank 0 failed: *WorkerLostError*",
            "* --rpc-backend simulated --rpc-seeds 100 --rpc-chaos 7",
            "rank 1 failed: assert 1 == 0",
            "As a result:",
            "  rank 0 *",
            "chaos seed 7: of * messages, * (*%)",
        ]
    )
    for leak in (
        "rank 0 failed in teardown: leaked RRefs that it holds: 1",
        "rank 1 failed in teardown: leaked RRefs that it owns: 1",
        "rank 1 failed in teardown: leaked autograd contexts: 1",
    ):
        result.stdout.fnmatch_lines([leak])


def test_skip_and_xfail_in_one_rank_decide_for_all(run_tests):
    result = run_tests(
        """
        @plain
        def test_skip(cluster):
            if cluster.rank == 1:
                pytest.skip("no GPU")
            cluster.barrier()

        @plain
        def test_xfail(cluster):
            if cluster.rank == 1:
                pytest.xfail("not yet")
            cluster.barrier()

        @pytest.mark.xfail(raises=KeyError, strict=True, reason="as marked")
        @plain
        def test_marked(cluster):
            if cluster.rank == 2:
                raise KeyError

        @pytest.mark.xfail(raises=KeyError)
        @plain
        def test_other_error():
            raise ValueError

        @pytest.mark.xfail(strict=True)
        @plain
        def test_passes_after_all():
            pass

        @plain
        def test_a_failure_beats_a_skip(cluster):
            if cluster.rank == 0:
                pytest.skip()
            assert cluster.rank != 1
        """,
        "-rsxf",
    )
    result.assert_outcomes(skipped=1, xfailed=2, failed=3)
    result.stdout.fnmatch_lines(
        [
            "SKIPPED * test_it.py:*: no GPU",
            "XFAIL *test_xfail*not yet",
            "XFAIL *test_marked*as marked",
            "FAILED *test_other_error*ValueError",
            "FAILED *test_passes_after_all*",
            "FAILED *test_a_failure_beats_a_skip*rank 1 failed*",
        ]
    )


def test_a_debugger_opens_in_the_rank_that_asks(run_tests):
    source = """
        @plain
        def test_it(cluster):
            answer = 40 + cluster.rank
            if cluster.rank == 2 and os.path.exists("stop"):
                breakpoint()
            assert answer != 41 or not os.path.exists("fail")
        """
    result = run_tests(source, "--rpc-debug-rank=1", stdin=b"next\np answer\nc\n")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["(Pdb rank 1) 41"])

    open("stop", "w").close()
    result = run_tests(source, stdin=b"p answer\nc\n")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["(Pdb rank 2) 42"])

    os.rename("stop", "fail")
    result = run_tests(source, "--pdb", stdin=b"p answer\nc\n")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["rank 1 failed:", "(Pdb rank 1) 41"])
    result.stdout.no_fnmatch_line("(Pdb) *")
