//! Kept directories and fstab lines, used as an administrator would use them. Each test is a shell function
//! in `tests/directories`.

use std::process::Command;

use crate::support::program::{PROGRAM, succeed};
use crate::support::root::require_root_fuse_and_loop;

fn run(file: &str, case: &str) {
    require_root_fuse_and_loop();
    let mut script = Command::new("tests/directories/run");
    println!("{}", succeed(script.args([PROGRAM, file, case])));
}

macro_rules! cases {
    ($($file:ident: $($case:ident)*;)*) => {
        mod as_root {$(
            mod $file {$(
                #[test]
                fn $case() {
                    crate::directories::run(stringify!($file), stringify!($case));
                }
            )*}
        )*}
    };
}

cases! {
    conflicts:
        whoever_would_go_on_with_the_hidden_copy_is_named
        both_versions_are_kept
        a_damaged_copy_is_written_again
        an_interrupted_sync_deletes_nothing_of_others
        a_power_cut_brings_back_no_slot_of_an_earlier_sync
        what_is_written_after_a_crash_outlives_the_journal
        unmounting_ends_it
        an_unmount_whose_sync_fails_keeps_the_data
        a_file_that_became_a_directory_after_a_crash_blocks_no_start
        the_journals_name_costs_no_file
        a_journal_of_format_1_is_settled
        a_directory_that_is_remade_after_a_crash_is_kept
        copies_that_were_linked_underneath_part_again;
    file_systems:
        acls_on_xfs
        a_project_quota_is_passed_through_and_a_late_one_jams_nothing
        flags_and_subvolumes_on_btrfs
        the_partitions_restrictions_hold
        links_and_directories_of_an_overlays_lower_layer
        an_undo_on_an_overlay_keeps_what_was_written_since
        encryption_on_ext4
        an_undo_on_an_overlay_restores_a_directory_whose_number_was_reused
        deleting_a_large_file_of_an_overlays_lower_layer_needs_no_room
        a_failed_write_below_an_overlay_fails_the_sync;
    wedges:
        many_files_and_a_deep_tree_take_little_memory
        a_sync_may_be_killed_like_any_program
        deleting_and_cutting_logs_frees_a_full_card
        a_lack_of_room_parts_no_database_from_its_journal
        what_the_card_can_never_hold_is_named_and_holds_up_nothing
        an_attribute_that_the_card_cannot_hold_is_named
        a_full_card_keeps_the_old_version_of_a_replaced_file
        a_read_only_disk_still_syncs
        a_directory_that_went_past_its_limit_starts_again
        leases_whose_holder_writes_before_it_lets_go_hold_up_no_sync
        a_sync_that_fills_btrfs_is_undone
        a_whiteout_that_an_overlay_refuses_is_named_and_holds_up_nothing
        each_sync_is_of_one_moment_while_files_move;
    fidelity:
        numbered_names_are_synced_through_many_renames
        an_overlays_upper_layer_means_the_same_after_a_restart
        an_attribute_may_grow_into_the_room_that_another_gives_up
        more_than_half_of_the_most_hard_links_are_renamed_at_once
        a_new_generation_number_loses_no_copy;
    fit:
        subdirectories_and_mounts_stay_underneath
        an_imported_set_up_starts_on_what_the_old_tool_held
        a_pass_through_that_is_moved_or_unmounted_loses_nothing
        settings_that_would_lose_files_are_refused
        a_disk_that_is_nearly_full_says_so
        node_exporter_shows_every_metric;
    fstab:
        lines_share_their_first_field_and_take_the_options_of_tmpfs
        the_flags_of_mount_are_taken
        a_disk_grows_by_a_remount_by_set_and_by_a_reload;
}
