//! An import gives denseram's algorithm and swap size, within the RAM that the old set-up could take.

use serde_json::json;

use super::{MIB, assert_noted, column, import_text, sample, toml_of};

#[test]
fn swap_gets_the_default_size_and_keeps_its_bound_on_ram() {
    const DEFAULT: u64 = 32768;
    for (text, size, limit) in [
        ("PERCENT=50\nALGO=lz4", DEFAULT, Some(4096)),
        ("ALGO=zstd\nSIZE=256", DEFAULT, Some(256)),
        ("swap lz4 1G 3G 5", DEFAULT, Some(1024)),
        ("swap lz4 3G 1G 5", DEFAULT, Some(1024)),
        // These had no bound below the machine's RAM.
        ("[zram0]\nzram-size = min(ram, 8192)", DEFAULT, None),
        ("PERCENT=150", DEFAULT, None),
        ("CONF_SWAPSIZE=512", DEFAULT, None),
        ("[Main]\nMechanism=swapfile", DEFAULT, None),
        // The default would be smaller, or would not fit.
        ("PERCENT=800", 65536, None),
        ("ALGO=lz4\nSIZE=32", 32, None),
        ("swap lz4 30M 90M 5", 90, Some(30)),
        // Several devices become one.
        (
            "[zram0]\nzram-size = ram / 8\n[zram1]\nzram-size = ram / 8",
            DEFAULT,
            Some(2048),
        ),
        (
            "[zram0]\nzram-size = 1024\n[zram1]\nzram-resident-limit = 500",
            DEFAULT,
            Some(1524),
        ),
    ] {
        let imported = import_text(text).unwrap();
        let found = ["size_bytes", "limit_bytes", "algorithm"].map(|key| column(&imported, key));
        assert_eq!(
            json!(found),
            json!([[size * MIB], [limit.map(|it| it * MIB)], ["auto"]]),
            "{text}"
        );
    }
    assert_noted(
        &import_text("PERCENT=50").unwrap(),
        &["that size is now the limit"],
    );
}

#[test]
fn merging_swap_loses_no_backing_store() {
    let text =
        "[zram0]\n[zram1]\nwriteback-device = /dev/sda2\n[zram2]\nwriteback-device = /dev/sdb2";
    assert_eq!(
        column(&import_text(text).unwrap(), "backing"),
        json!(["/dev/sda2", "/dev/sdb2"])
    );
    let text = "[zram0]\nswap-priority = 5\n[zram1]\nswap-priority = 9";
    assert_eq!(column(&import_text(text).unwrap(), "priority"), json!([9]));
}

#[test]
fn the_old_values_are_comments_that_can_be_turned_back_on() {
    let toml = toml_of(&sample("zram-generator.conf"));
    let old = "# size = \"min(ram / 2, 3072)\"\n# algorithm = \"zstd:5\"\n";
    let swap = toml
        .split("\n\n")
        .find(|it| it.starts_with("[device.zram0]"))
        .unwrap();
    assert!(format!("{swap}\n").ends_with(old), "{toml}");
    assert!(
        !swap.contains("\nsize") && !toml.contains("\nalgorithm"),
        "{toml}"
    );
}
