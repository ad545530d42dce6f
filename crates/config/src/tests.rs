//! Tests of loading and validating the configuration file.

use std::fs;

use denseram_device::{Attach, Backing, Spec, Usage};
use denseram_size::{GIB, MIB};
use denseram_store::Algorithm;

use super::*;

const HOST: Host = Host {
    ram: 8 * GIB,
    has_probe: || true,
};

/// Writes `files` to a temporary directory, and loads `denseram.toml` from there.
fn load_files(files: &[(&str, &[u8])], host: Host) -> Result<Vec<DeviceConfig>, String> {
    let directory = tempfile::tempdir().unwrap();
    fs::create_dir(directory.path().join("denseram.d")).unwrap();
    for (name, content) in files {
        fs::write(directory.path().join(name), content).unwrap();
    }
    load(&directory.path().join("denseram.toml"), host).map_err(|error| format!("{error:#}"))
}

fn load_text(text: &str) -> Result<Vec<DeviceConfig>, String> {
    load_files(&[("denseram.toml", text.as_bytes())], HOST)
}

#[test]
fn every_key_of_version_1_keeps_its_meaning() {
    let devices = load_text(
        r#"version = 1
        [device.swap]
        enabled = true
        host-memory-limit = "8G"
        size = "min(ram * 2, 12G)"
        limit = "25%"
        algorithm = "zstd:5"
        priority = 7
        oom-kill = false
        backing = "/var/lib/swap.flash"
        backing-size = "4G"
        write-budget = "512M"
        [device.build]
        size = "1G"
        mount = "/srv//build/"
        owner = "root:42"
        mode = "1770""#,
    )
    .unwrap();
    let swap = Spec {
        sector_bytes: 4096,
        file_system: Default::default(),
        name: "swap".into(),
        size: 12 * GIB,
        has_default_size: false,
        limit: Some(2 * GIB),
        limit_formula: Some("25%".into()),
        supervised: false,
        algorithm: Algorithm::Zstd(5),
        usage: Usage::Swap {
            priority: 7,
            oom_kill: false,
        },
        attach: Attach::Auto,
        backing: Some(Backing {
            path: "/var/lib/swap.flash".into(),
            size: Some(4 * GIB),
            write_budget: Some(512 * MIB),
            force: false,
        }),
    };
    assert_eq!((devices[0].spec(), devices[0].skipped), (swap, None));
    let mount = &devices[1];
    assert_eq!(
        (mount.mount().unwrap().to_str(), mount.mode),
        (Some("/srv/build"), Some(0o1770))
    );
    assert_eq!(
        mount.owner().unwrap(),
        Owner {
            user: Some(0),
            group: Some(42)
        }
    );
}

#[test]
fn the_packaged_file_gives_swap_that_suits_the_machine() {
    let files = [(
        "denseram.toml",
        &include_bytes!("../../../packaging/denseram.toml")[..],
    )];
    let sizes = |host| Vec::from_iter(load_files(&files, host).unwrap().iter().map(|d| d.size));
    assert_eq!(sizes(HOST), [32 * GIB]);
    assert_eq!(
        sizes(Host {
            ram: 64 * GIB,
            ..HOST
        }),
        [64 * GIB]
    );
    assert_eq!(
        sizes(Host {
            has_probe: || false,
            ..HOST
        }),
        [8 * GIB]
    );
}

#[test]
fn drop_ins_override_key_by_key_in_the_order_of_their_names() {
    let files: [(&str, &[u8]); 5] = [
        (
            "denseram.toml",
            b"[device.swap]\nsize='1G'\nlimit='100M'\nalgorithm='lz4'",
        ),
        ("denseram.d/20-late.toml", b"device.swap.size='3G'"),
        (
            "denseram.d/10-early.toml",
            b"[device.swap]\nsize='2G'\nlimit='none'",
        ),
        ("denseram.d/30-old.toml.bak", b"not read"),
        ("denseram.d/.40-editor.toml", b"not read"),
    ];
    let swap = &load_files(&files, HOST).unwrap()[0];
    assert_eq!(
        (swap.size, swap.limit, swap.algorithm),
        (3 * GIB, None, Algorithm::Lz4)
    );
}

#[test]
fn the_command_lines_spellings_work_here_too() {
    let text =
        "[device.a]\nlimit = 0\nalgorithm = 'lzo-rle'\nbacking = '/f'\nwrite-budget = '1G/day'";
    let device = load_text(text).unwrap().remove(0);
    assert_eq!((device.limit, device.algorithm), (None, Algorithm::Lz4));
    assert!(device.note.unwrap().contains(":3: there is no lzo"));
    assert_eq!(device.backing.unwrap().write_budget, Some(GIB));
}

#[test]
fn a_device_can_be_left_out_in_three_ways() {
    for setting in [
        "enabled = false",
        "host-memory-limit = '8191M'",
        "size = '(ram < 4G) * 1G'",
    ] {
        let devices = load_text(&format!("[device.swap]\n{setting}")).unwrap();
        assert!(devices[0].skipped.is_some(), "{setting}");
    }
}

#[test]
fn files_saved_on_other_systems_read_the_same() {
    let text = "\u{feff}# Größe\r\n[device.swap]\r\nsize = \"3G\"\r\n";
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [
        text.as_bytes(),
        &utf16,
        b"# Gr\xf6\xdfe\r[device.swap]\rsize = '3G'",
    ] {
        assert_eq!(
            load_files(&[("denseram.toml", bytes)], HOST).unwrap()[0].size,
            3 * GIB
        );
    }
}

#[test]
fn errors_name_the_line_and_the_fix() {
    for (lines, expected) in [
        (
            "sise = '1G'",
            ":2: unknown key \"sise\"; the nearest valid key is \"size\"",
        ),
        ("zram-size = '1G'", "nearest valid key is \"size\""),
        (
            "write_budget = '1G'",
            "nearest valid key is \"write-budget\"",
        ),
        ("algo = 'lz4'", "nearest valid key is \"algorithm\""),
        ("mount-point = '/a'", "nearest valid key is \"mount\""),
        ("\nsize = 2G", ":3: cannot read `size = 2G`"),
        ("size = 2048", ":2: size: 2048 needs a unit"),
        ("size = '2K'", ":2: size: a device's size is from 1 MiB"),
        ("size = ['1G']", "one plain value"),
        ("priority = 40000", "from -1 to 32767"),
        ("mode = '755'", ":2: mode needs a mount"),
        ("mount = '/a'", ":1: a needs a size"),
        ("mount = 'a'", "full path"),
        ("mount = '/'", "full path"),
        ("mount = '/a'\npriority = 1", ":3: priority is for swap"),
        ("mount = '/a'\nmode = 'rwx'", "octal"),
        ("size = '1G'\npersist = true", ":3: persist needs a mount"),
        (
            "size = '1G'\nmount = '/a'\nsync-interval = '1h'",
            ":4: sync-interval needs persist",
        ),
        (
            "size = '1G'\nmount = '/a'\npersist = true\nsync-interval = 30",
            "like 30m",
        ),
        (
            "size = '1G'\nmount = '/a'\nmount-options = 'dev suid'",
            "commas",
        ),
        (
            "size = '1G'\nmount = '/a'\nmkfs-options = '-L \"a'",
            "quote",
        ),
        ("nbd = '/a'", ":1: a needs a size"),
        ("nbd = 'a.sock'", "full path"),
        ("nbd = '10809'", "write 127.0.0.1:10809"),
        ("nbd = '/a'\nmount = '/b'", ":2: nbd and mount exclude"),
        ("nbd = '/a'\npriority = 1", ":3: priority is for swap"),
        (
            "nbd = 'localhost:1'\nmode = 600",
            ":3: mode is for a socket",
        ),
        ("write-budget = '1G'", "needs a backing path"),
        (
            "backing = '/f'\n[device.b]\nbacking = '/f'",
            ":3: b and a both use \"/f\"",
        ),
        ("[device.'b c']", ":2: \"b c\" is not a device name"),
        ("[zram0]", "denseram import"),
    ] {
        let error = load_text(&format!("[device.a]\n{lines}")).unwrap_err();
        assert!(
            error.contains("denseram.toml:") && error.contains(expected),
            "{lines}: {error}"
        );
    }
    assert!(
        load_text("size = '1G'")
            .unwrap_err()
            .contains("[device.swap]")
    );
    assert!(
        load_text("future = 1\nversion = 2")
            .unwrap_err()
            .contains("a later denseram")
    );
}

#[test]
fn limits_are_enforced() {
    let devices = |count| String::from_iter((0..count).map(|n| format!("[device.d{n}]\n")));
    assert_eq!(load_text(&devices(256)).unwrap().len(), 256);
    assert!(
        load_text(&devices(257))
            .unwrap_err()
            .contains("at most 256 devices")
    );
    let endless = load(Path::new("/dev/zero"), HOST).unwrap_err();
    assert!(endless.to_string().contains("at most 1 MiB"));
}

#[test]
fn imported_swap_keeps_its_size_on_a_kernel_without_the_probe() {
    let directory = tempfile::TempDir::new().unwrap();
    let file = directory.path().join("zramswap");
    std::fs::write(&file, "PERCENT=25").unwrap();
    let host = Host {
        ram: 8 << 30,
        has_probe: || false,
    };
    let plan = crate::import::import(Some(&file), None, host).unwrap();
    assert_eq!(
        (plan.devices[0].size, plan.devices[0].limit),
        (2 << 30, None)
    );
    let stop = crate::import::Step::DisableUnit {
        name: "zramswap",
        stops: true,
    };
    assert!(plan.switch_off.steps().eq([&stop]) && !plan.switch_off.needs_reboot());
}
