# shellcheck shell=bash
# Tests that a sync tells similar names apart.

numbered_names_are_synced_through_many_renames() {
    card 64M
    keep
    python3 "$HERE/../clients/kept_churn.py" k card/k under/k 1 10
}
