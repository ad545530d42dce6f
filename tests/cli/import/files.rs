//! Importing a single configuration file of each tool.

use std::fs::{self, File};
use std::process::Command;

use assert_cmd::cargo::cargo_bin_cmd;
use serde_json::json;
use tempfile::TempDir;

use super::{
    MIB, assert_noted, assert_old_sizes, column, import, import_named, import_text, import_with,
    sample, toml_of, tree,
};
use crate::support::program::PROGRAM;

const SAMPLES: [&str; 7] = [
    "folder2ram.conf",
    "asd.conf",
    "zram-init",
    "zram-generator.conf",
    "zramswap",
    "armbian-zram-config",
    "ztab",
];

#[test]
fn zram_generator_gives_swap_and_mounts() {
    let imported = import(&sample("zram-generator.conf")).unwrap();
    let expected = json!([
        {
            "name": "zram0", "usage": "swap", "size_bytes": 32768 * MIB, "limit_bytes": 1024 * MIB,
            "imported_size_bytes": 3072 * MIB, "imported_algorithm": "zstd:5",
            "algorithm": "auto", "priority": 50, "mount_point": null, "persist": false,
            "backing": "/dev/disk/by-partlabel/spill",
        },
        {
            "name": "zram1", "usage": "mount", "size_bytes": 1024 * MIB, "limit_bytes": null,
            "imported_size_bytes": 1024 * MIB, "imported_algorithm": null,
            "algorithm": "auto", "priority": null, "mount_point": "/var/build", "backing": null,
            "persist": false,
        },
    ]);
    assert_eq!(imported["devices"], expected);
    assert_noted(&imported, &[":13: fs-type ext2 becomes ext4"]);
}

#[test]
fn the_other_formats_give_swap() {
    for (name, sizes, limits, priorities, note) in [
        (
            "zramswap",
            json!([4096 * MIB]),
            json!([4096 * MIB]),
            json!([90]),
            "there is no lzo-rle",
        ),
        (
            "armbian-zram-config",
            json!([12288 * MIB]),
            json!([2048 * MIB]),
            json!([5]),
            "RAMLOG",
        ),
        (
            "ztab",
            json!([750 * MIB, 188 * MIB]),
            json!([250 * MIB, 58 * MIB]),
            json!([75, null]),
            "ztab:3: this row is left out",
        ),
    ] {
        let imported = import(&sample(name)).unwrap();
        let found = ["imported_size_bytes", "limit_bytes", "priority"]
            .map(|field| column(&imported, field));
        assert_eq!(found, [sizes, limits, priorities], "{name}");
        assert_noted(&imported, &[note]);
    }
}

#[test]
fn sizes_are_what_zram_would_have_had() {
    for (text, mebibytes) in [
        ("[zram0]", &[4096][..]),
        (
            "\u{feff}[zram0] # main\r\n\tzram-size\t=\t\"ram / 4\" ; a quarter\r\n",
            &[2048],
        ),
        (
            "[zram0]\nzram-size = min(ram, 4096) + \\\n  max(ram - 4096, 0) / 2",
            &[6144],
        ),
        ("[zram0]\nzram-size = 2k#two", &[2000]),
        ("[zram0]\nzram-size = min(ram, 4G)", &[8192]),
        ("[zram0]\nzram-size = 100\nzram-fraction = 0.1", &[819]),
        (
            "[zram0]\nzram-fraction = 1.0\nmax-zram-size = 6000",
            &[6000],
        ),
        ("[zram0]\nzram-fraction = 1\nmax-zram-size = none", &[8192]),
        (
            "[zram0]\nmemory-limit = 8191\n[zram1]\nhost-memory-limit = 8192",
            &[4096],
        ),
        (
            "[zram10]\nzram-size=10\n[zram0]\nzram-size=0\n[zram2]\nzram-size=2",
            &[12],
        ),
        ("#ALGO=lz4\n#PERCENT=50", &[512]),
        ("export SIZE='1024' # a GiB\r\nPERCENT=\r\n", &[1024]),
        ("ALGO=lz4 GIB=1024; SIZE=$((2 * ${GIB}))", &[2048]),
        ("ALGO=lz4\nSIZE=3*1024", &[3072]),
        ("PRIORITY=1\nSIZE=2G", &[2048]),
        ("PERCENT = \"25\"", &[2048]),
        ("PERCENT=10\nPERCENT=75%", &[6144]),
        ("CORES=4\nALLOCATION=300", &[300]),
        ("ENABLED=true\n#ZRAM_PERCENTAGE=50", &[4096]),
        ("ENABLED=\"false\"\nSWAP_ALGORITHM=lzo", &[]),
        ("ENABLED=true\nSWAP=false", &[]),
        ("  swap  lz4  0  2g  10 # no tuning\r\n", &[2048]),
        (
            "set!a = echo 3\nset!b = ! echo a / 4\n[zram0]\nzram-size = ram * b",
            &[6144],
        ),
        ("[zram0]\nzram-size = 5000%4000", &[1000]),
        ("[zram0]\nmount-point = ///\n[zram1]\nfs-type = ext2", &[]),
        ("PORTION=300\nMAX_SIZE=99999", &[16384]),
        ("PORTION=25", &[2048]),
        ("[Main]\n#Mechanism=auto\n[Zram]\n#MaxSizeMiB=2048", &[2048]),
        ("[Zram]\nFixedSizeMiB=5000", &[5000]),
        ("[Main]\nMechanism=swapfile\n[File]\nMaxSizeMiB=500", &[500]),
        ("[Main]\nMechanism=none", &[]),
        ("CONF_SWAPSIZE=3072", &[2048]),
        ("CONF_SWAPSIZE=3072\nCONF_MAXSWAP=", &[3072]),
        ("CONF_SWAPFACTOR=1\nCONF_MAXSWAP=9000", &[8202]),
        ("zram_enabled=1", &[2048]),
        ("zram_enabled=1\nzram_size=$(( RAM_SIZE / 2 ))", &[4096]),
        ("zram_enabled=1\nzram_size=$(($RAM_SIZE/8))K", &[1024]),
        ("zram_enabled=1\nzram_size=512M", &[512]),
        ("zram_enabled=0\nswapfc_enabled=1", &[]),
        (
            r#"KERNEL=="zram[0-3]", ATTR{disksize}="536870912""#,
            &[2048],
        ),
    ] {
        assert_old_sizes(&import_text(text).expect(text), mebibytes);
    }
}

#[test]
fn no_command_is_run() {
    let root = TempDir::new().unwrap();
    let touch = format!("touch {}/ran", root.path().display());
    for unneeded in [
        format!("set!x = {touch}\n[zram0]"),
        format!("PERCENT=9; {touch}\nCORES=`{touch}`"),
    ] {
        assert_noted(&import_text(&unneeded).unwrap(), &["not run"]);
    }
    let limited = format!("set!x = {touch}\n[zram0]\nzram-resident-limit = x * 3/4");
    assert_noted(
        &import_text(&limited).unwrap(),
        &["For now there is no limit"],
    );
    for needed in [
        format!("set!x = {touch}\n[zram0]\nzram-size = x"),
        format!("PERCENT=$({touch})"),
    ] {
        assert!(import_text(&needed).unwrap_err().contains("written out"));
    }
    assert_eq!(fs::read_dir(root.path()).unwrap().count(), 0);
}

#[test]
fn what_cannot_be_read_is_named_with_its_line() {
    for (text, expected) in [
        (
            "[zram0]\nzram-size = 8G",
            "copy:2: zram-generator counts in MiB",
        ),
        ("[zram0]\nzram-size = ram /", "copy:2: cannot work out"),
        (
            "[zram0]\nswap-priority = high",
            "copy:2: \"high\" is not a whole number",
        ),
        (
            "[zram0]\nmount-point = var",
            "copy:2: mount: \"var\" must be a full path",
        ),
        ("PERCENT=\"5", "copy:1: a quote"),
        ("PERCENT=2 0", "copy:1: PERCENT has more than one word"),
        ("PERCENT=half", "copy:1: \"half\" is not a percentage"),
        (
            "PERCENT=1\nif true; then\nPERCENT=2\nfi",
            "copy:2: only a shell",
        ),
        ("swap lz4 1G 2G\nswap lz4", "copy:2: this is not a row"),
        ("[Main]\nMechanism=zswap", "copy:2: Mechanism is auto"),
        (r#"ATTR{disksize}="$env{SIZE}""#, "copy:1: only udev"),
    ] {
        let error = import_text(text).unwrap_err();
        assert!(error.contains(expected), "{text}: {error}");
    }
}

#[test]
fn the_result_is_a_configuration_that_start_reads() {
    let odd = tree(&[(
        "a\nb",
        "[zram0]\nmount-point = /a \"b\"#\\c\noptions = x\u{1b}y",
    )]);
    for file in SAMPLES
        .into_iter()
        .chain([
            "foreign-pop",
            "foreign-rpi",
            "foreign-udev",
            "back-a",
            "many-a",
            "modulo-a",
        ])
        .map(sample)
        .chain([odd.path().join("a\nb")])
    {
        let config = odd.path().join("denseram.toml");
        fs::write(&config, toml_of(&file)).unwrap();
        let mut start = cargo_bin_cmd!("denseram");
        let plan = start
            .args(["start", "--dry-run", "--config"])
            .arg(config)
            .unwrap()
            .stdout;
        let plan = String::from_utf8(plan).unwrap();
        assert!(
            plan.contains("of swap")
                || plan.contains("keeping")
                || plan.contains("on /a \"b\"#\\c,"),
            "{file:?}: {plan}"
        );
    }
}

#[test]
fn each_tools_file_is_read_by_its_own_rules() {
    for (file, tool, mebibytes, algorithm, priority, backing) in [
        (
            "foreign-pop/pop-zram",
            "pop-zram",
            12288,
            Some("lz4"),
            1000,
            None,
        ),
        (
            "foreign-rpi/swap.conf",
            "rpi-swap",
            3072,
            None,
            100,
            Some("/var/swap"),
        ),
        (
            "foreign-udev/99-zram.rules",
            "udev",
            6144,
            Some("lz4"),
            100,
            None,
        ),
        (
            "back-a",
            "zram-generator",
            1024,
            None,
            100,
            Some("/var/swap"),
        ),
        ("many-a", "zram-generator", 4096, None, 100, None),
        (
            "level-a",
            "zram-generator",
            4096,
            Some("zstd:19"),
            100,
            None,
        ),
        ("modulo-a", "zram-generator", 8192, None, 100, None),
    ] {
        let imported = import(&sample(file)).unwrap();
        assert_old_sizes(&imported, &[mebibytes]);
        let found = ["usage", "imported_algorithm", "priority", "backing"]
            .map(|key| &imported["devices"][0][key]);
        assert_eq!(
            json!(found),
            json!(["swap", algorithm, priority, backing]),
            "{file}"
        );
        assert_eq!(imported["tools"], json!([tool]));
    }
    assert_noted(
        &import(&sample("level-a")).unwrap(),
        &["the closest to 22 is 19"],
    );
    let many = import(&sample("many-a")).unwrap();
    assert_noted(&many, &["8 swap devices become one"]);
    assert!(many["commands"].to_string().contains("swapoff /dev/zram7"));
}

#[test]
fn mounts_get_only_the_notes_that_are_true() {
    let tmp = import(&sample("tmp-a")).unwrap();
    assert_eq!(column(&tmp, "mount_point"), json!(["/tmp"]));
    let kept = import(&sample("opts-a")).unwrap();
    assert_eq!(column(&kept, "mount_point"), json!(["/srv/scratch"]));
    assert_eq!(kept["notes"], json!([]));
    assert!(toml_of(&sample("opts-a")).contains("mount-options = \"rw,nosuid,nodev,noatime\""));
    let lost = import_text("[zram0]\nmount-point = /a\noptions = nodiscard").unwrap();
    assert_noted(&lost, &["would give no RAM back"]);
}

#[test]
fn mounts_allow_dev_and_suid_if_they_did_before() {
    for (text, options) in [
        ("[zram0]\nmount-point = /a", "defaults"),
        (
            "[zram0]\nmount-point = /a\noptions = discard,nosuid",
            "defaults,nosuid",
        ),
        ("dir lz4 50M 150M /a", "defaults"),
        ("PATH_DISK=/a", "noexec"),
    ] {
        let toml = toml_of(&tree(&[("copy", text)]).path().join("copy"));
        assert!(
            toml.contains(&format!("mount-options = \"{options}\"\n")),
            "{toml}"
        );
    }
}

#[test]
fn another_zram_device_is_no_backing_store() {
    let text = "[zram0]\nwriteback-device = /dev/zram1\n[zram1]\nfs-type = ext2";
    let imported = import_text(text).unwrap();
    assert_eq!(column(&imported, "backing"), json!([null]));
    assert_noted(&imported, &["/dev/zram1 is left out as a backing store"]);
}

#[test]
fn log2ram_gives_kept_directories_and_never_swap() {
    let file = sample("foreign-log/log2ram.conf");
    for imported in [
        import(&file),
        import_text(&fs::read_to_string(&file).unwrap()),
    ] {
        let imported = imported.unwrap();
        assert_old_sizes(&imported, &[250]);
        let found = ["usage", "mount_point", "limit_bytes"].map(|key| &imported["devices"][0][key]);
        assert_eq!(json!(found), json!(["mount", "/var/log", 104 * MIB]));
        assert_eq!(imported["commands"][0], "systemctl disable log2ram");
    }
    assert!(toml_of(&file).contains("persist = true"));
    let on_tmpfs = "SIZE=40M\nLOG_DISK_SIZE=100M\nPATH_DISK='/var/log;/home/a b/log/;/srv/.x y'";
    let on_tmpfs = import_text(on_tmpfs).unwrap();
    assert_old_sizes(&on_tmpfs, &[50; 3]);
    assert_eq!(column(&on_tmpfs, "name"), json!(["log", "log2", "kept"]));
    assert_old_sizes(
        &import_text("SIZE=40M\nUSE_RSYNC=false\nMAIL=true").unwrap(),
        &[50],
    );
}

#[test]
fn one_common_key_does_not_identify_a_tool() {
    for (text, cause) in [
        ("SIZE=1024", "SIZE alone does not show"),
        ("ENABLED=true", "ENABLED alone does not show"),
        ("ENABLED=true\nSIZE=50M", "another tool's file"),
        ("ALGO=lz4\nSIZE=2\nDEVICES=4", "has ALGO but no DEVICES"),
        ("[Main]\nPERCENT=5", "[Main] and its keys"),
        ("[device.swap]", "denseram's own configuration"),
        ("Dear diary", "no settings of a tool that is known"),
    ] {
        let error = import_text(text).unwrap_err();
        assert!(error.contains(cause), "{text}: {error}");
    }
    // The file's name identifies the tool, unless the contents contradict the name. `--from` identifies the
    // tool too.
    assert_old_sizes(&import_named("zramswap.bak", "SIZE=1024").unwrap(), &[1024]);
    assert_old_sizes(
        &import_named("armbian-zram-config", "ENABLED=true").unwrap(),
        &[4096],
    );
    assert_eq!(
        import_named("zramswap", "PORTION=25").unwrap()["tools"],
        json!(["pop-zram"])
    );
    let root = tree(&[("copy", "SIZE=1024")]);
    let named = import_with(&root.path().join("copy"), &["--from=zram-tools"]);
    assert_old_sizes(&named.unwrap(), &[1024]);
}

#[test]
fn udev_rules_behind_a_goto_need_not_name_zram() {
    let rules = r#"KERNEL!="zram0", GOTO="zram_end"
ATTR{comp_algorithm}="lz4"
ATTR{mem_limit} = "300M"
ATTR{disksize}="1G"
LABEL="zram_end"
KERNEL=="sda", ATTR{queue/scheduler}="bfq""#;
    let imported = import_named("99-zram.rules", rules).unwrap();
    assert_old_sizes(&imported, &[1024]);
    assert_eq!(column(&imported, "limit_bytes"), json!([300 * MIB]));
    assert_eq!(column(&imported, "imported_algorithm"), json!(["lz4"]));
}

#[test]
fn a_user_sees_the_commands_once() {
    let root = TempDir::new().unwrap();
    let path = root.path().join("out");
    let run = |redirect: &dyn Fn(&mut Command, File)| {
        let mut command = Command::new(PROGRAM);
        redirect(
            command.arg("import").arg(sample("zramswap")),
            File::create(&path).unwrap(),
        );
        let output = command.output().unwrap();
        let texts = [output.stdout, output.stderr, fs::read(&path).unwrap()]
            .map(|it| String::from_utf8(it).unwrap());
        ["systemctl disable", "there is no lzo"]
            .map(|words| texts.each_ref().map(|it| it.matches(words).count()))
    };
    assert_eq!(run(&|_, _| {}), [[1, 0, 0], [1, 1, 0]]);
    assert_eq!(
        run(&|command, file| _ = command.stdout(file)),
        [[0, 1, 1]; 2]
    );
    let both = run(&|command, file| _ = command.stderr(file.try_clone().unwrap()).stdout(file));
    assert_eq!(both, [[0, 0, 1]; 2]);
}
