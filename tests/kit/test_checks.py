"""Each check fails a wrong program, says why, and passes the right ones."""

import re
from pathlib import Path

import pytest

from tests.kit.reports import FEW_PLUGINS, Session

HERE = Path(__file__).parent
# What the report of each wrong program starts with, or, after "...", contains.
REPORTS = {
    "only_the_first_tensor_rank_clips_the_norms": "the replicas of weight differ since",
    "norms_over_a_split_sequence_keep_their_own_gradients": "the replicas of weight",
    "the_head_comes_untied_from_the_embedding": "the replicas of embedding differ",
    "a_deferred_gradient_is_added_after_the_reduction": "the replicas of 0.weight",
    "the_trainer_leaves_the_reducer_switched_off": "... since optimizer step 1",
    "the_first_microbatch_is_reduced_and_not_the_last": "... since optimizer step 1",
    "no_sync_covers_the_forward_of_the_last_microbatch": "... after optimizer step 1",
    "the_backbone_is_unfrozen_after_wrapping": "... since optimizer step 4",
    "each_hsdp_replica_starts_from_its_own_seed": "... before the first optimizer step",
    "an_activation_is_freed_while_it_is_being_sent": "rank 0 frees or replaces",
    "the_next_gradients_go_into_a_bucket_that_is_being_reduced": "... seen in copy_",
    "a_staged_receive_is_copied_back_at_once": "rank 1 reads the result",
    "columns_are_scattered": "rank 0 passes a view with gaps to scatter",
    "the_checkpoint_is_deleted_under_its_readers": "... rank 0 removes it",
    "saving_returns_before_the_metadata_is_written": "... metadata.json",
    "the_version_file_is_seen_while_it_is_empty": "... rank 1 reads it",
    "the_loss_is_a_mean_of_each_ranks_own_tokens": "... in step 1, the loss is",
    "a_loss_that_is_already_global_is_averaged_again": "... 2.bias is 0.5 times",
    "a_shard_group_of_one_reduces_nothing": "... the gradient of 2.bias is off",
    "a_contiguous_copy_is_reduced_and_dropped": "... the gradient of 0.bias",
    "the_plateau_is_judged_by_each_ranks_own_loss": "... since optimizer step 3",
    "only_the_first_rank_resumes": "... before the first optimizer step",
    "the_prepared_model_is_unwrapped_before_training": "... since optimizer step 1",
    "a_static_graphs_backward_skips_the_wrappers_output": "the replicas of weight",
    "the_routers_local_gradient_is_taken_for_the_whole": "the replicas of 0.weight",
    "the_router_is_not_marked_for_the_sequences_reduction": "the replicas of 1.weight",
    "the_norms_hooks_are_on_parameters_that_get_replaced": "the replicas of weight",
    "a_plain_gather_cuts_off_the_router": "... the gradient of 0.bias is missing",
    "shards_are_clipped_by_their_own_norm": "... the gradient of 2.bias is off",
    "only_the_first_tensor_rank_counts_in_the_norm": "... 2.bias is 1.319 times",
    "ranks_have_gradients_for_different_parts_of_one_shard": "... of only 1.weight",
    "clearing_a_bucket_resets_the_turn_of_the_buffers": "... seen in copy_",
    "shards_are_saved_into_a_folder_that_another_rank_makes": "... race for the folder",
    "one_rank_changes_a_weight": "the replicas of 2.bias differ since optimizer step 2",
    "one_rank_loads_the_best_weights": "the replicas of 0.weight differ at the end",
    "updates_by_hand": "the replicas of 0.weight differ\n",
    "replicated_dtensors": "the replicas of 2.weight differ at the end",
    "from_local": "the replicas of a DTensor of shape [8, 4] differ",
    "tensor_ranks_share_their_batch": "the replicas of a DTensor of shape [8, 4]",
    "every_member_declares": "... rank 1 did not declare them",
    "declared_names_agree": "... only some ranks have 'embedding'",
    "a_step_before_the_hooks_reductions_end": "... reads the result of an asynchronous",
    "an_input_is_changed_through_numpy": "... changes the input of an asynchronous",
    "nobody_waits": "nobody waited for the asynchronous all_reduce",
    "a_result_is_reduced_again": "... seen in all_reduce",
    "a_column": "... passes a view with gaps to all_reduce",
    "every_rank_saves": "... last.pt",
    "a_broadcast_orders_one_way": "ranks 0 and 1 race for the file",
    "order_passes_along_a_chain": "ranks 0 and 2 race for the file",
    "a_subgroup_orders_only_its_members": "ranks 0 and 2 race for the file",
    "an_asynchronous_barrier_orders_at_its_wait": "ranks 0 and 1 race for the file",
    "the_clusters_barrier_orders": "ranks 0 and 1 race for the file",
    "a_lock_orders": "... /cache",
    "fsdp_layers": "... for the FSDP layer right",
    "fsdp_roots": "the ranks disagree on the layer of collective 1",
    "ddp_buckets": "... for DDP bucket 0, sent after the gradient of 0.",
    "new_groups": "the ranks disagree on the members of new group 1",
    "one_process": "... the output of the layer 2 is 2 times what it is in one process",
    "unread_errors": "... AssertionError: the remote check",
    "exits": "ranks 0, 1 failed: every rank left the test early, by sys.exit(0)",
    "a_rule_on_collectives": "the fault kill('all_gather') at",
    "a_rule_on_frames": "the fault duplicate(CALL, skip=100) at",
}
# The manual counts these, and says why they are out of sight.
MISSED = {
    "the_last_microbatch_is_accumulated_after_the_reduction",
    "ranks_log_different_metrics",
    "ranks_take_turns_at_differently_shuffled_data",
    "every_rank_draws_the_same_batches",
    "every_rank_clears_the_old_run",
    "every_rank_removes_the_worse_checkpoint",
    "the_last_rank_uploads_a_folder_that_is_being_filled",
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checks")
    for name in ("checked_programs", "reported_bugs", "later_bugs"):
        (folder / f"test_{name}.py").write_text((HERE / f"{name}.py").read_text())
    return Session(folder, (), FEW_PLUGINS)


def test_wrong_programs_fail_and_are_explained(run):
    unexplained, seen = {}, set()
    for case in (case for case in run.cases if "wrong" in case):
        seen.add(name := case.removeprefix("test_").partition("[")[0])
        if name in MISSED:
            continue
        report, expected = run.failure(case), REPORTS[name]
        _, anywhere, part = expected.rpartition("... ")
        if not (part in report if anywhere else report.startswith(part)):
            unexplained[case] = report
    assert unexplained == {}
    assert seen == REPORTS.keys() | MISSED


def test_right_programs_pass(run):
    right = [case for case in run.cases if "wrong" not in case]
    assert len(right) > len(REPORTS)
    for case in right:
        run.assert_passed(case)


def test_a_report_groups_the_ranks_and_gives_the_users_stack(run):
    report = run.failure("test_one_rank_changes_a_weight[wrong]")
    assert re.search(
        r"\n  ranks 0, 1  checksum \w{8}\n  rank 2  checksum \w{8}\n", report
    )
    stack = run.failure("test_a_broadcast_orders_one_way[wrong]").split("Stack of ")[1]
    functions = re.findall(r"test_checked_programs.py:\d+ in (\w+)", stack)
    assert functions == ["test_a_broadcast_orders_one_way", "hand_over"]
