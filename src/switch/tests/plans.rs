//! What a switch does, says and refuses on particular machines.

use std::fs;

use denseram_config::DEFAULT_PATH;

use super::machine::{Machine, OURS, ZRAM};
use crate::switch::packaged::{DEFAULT_CONFIG, ENABLING_LINK, PROGRAM, SYSTEMD_FILES};
use crate::switch::system::RunningDevice;
use crate::switch::{Record, describe_plan, record};

fn plan_text(machine: &Machine) -> String {
    describe_plan(&machine.plan().unwrap(), &machine.disk)
}

#[track_caller]
fn assert_says(text: impl ToString, words: &str) {
    assert!(text.to_string().contains(words), "{}", text.to_string());
}

#[test]
fn every_file_of_the_package_for_systemd_is_in_the_list() {
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/systemd")).unwrap() {
        let name = format!("/{}", entry.unwrap().file_name().display());
        let is_listed = SYSTEMD_FILES.iter().any(|it| it.0.ends_with(&name));
        assert!(is_listed, "add {name} to SYSTEMD_FILES");
    }
}

#[test]
fn what_a_package_has_installed_is_used_and_its_configuration_comes_back() {
    let machine = Machine::with(&["zramswap"]);
    machine.write(PROGRAM, "the program");
    machine.write(DEFAULT_PATH, DEFAULT_CONFIG);
    for (path, text, _) in SYSTEMD_FILES {
        machine.write(&format!("/usr/lib/systemd/{path}"), text);
    }
    let files = machine.files();
    assert!(machine.forward().unwrap().until_reboot.is_empty());
    assert!(!machine.disk.has("/etc/systemd/system/denseram.service"));
    assert_says(machine.read(DEFAULT_PATH), "(zram-tools)");
    assert!(!machine.read(DEFAULT_PATH).contains("systemctl disable"));
    machine.undo().unwrap();
    assert_eq!((machine.in_use(), machine.files()), (vec![ZRAM], files));
}

#[test]
fn the_old_tools_come_back_if_the_program_is_removed() {
    let machine = Machine::with(&["zram-generator", "log2ram"]);
    machine.forward().unwrap();
    fs::remove_file(machine.disk.at(PROGRAM)).unwrap();
    assert_eq!(machine.boot(), [ZRAM, "log2ram"]);
}

#[test]
fn pages_that_would_not_fit_stay_in_zram_until_switch_is_run_again() {
    let machine = Machine::with(&["zramswap"]);
    let plenty = machine.read("/proc/meminfo");
    machine.write("/proc/meminfo", "MemAvailable: 150000 kB\n");
    assert_says(
        &machine.forward().unwrap().until_reboot[0],
        "too much to read back",
    );
    assert_eq!(machine.in_use(), [ZRAM, OURS]);
    machine.write("/proc/meminfo", &plenty);
    let record = Record::load(&machine.disk).unwrap().unwrap();
    assert!(
        machine
            .switch()
            .finish(&record)
            .unwrap()
            .until_reboot
            .is_empty()
    );
    assert_eq!(machine.in_use(), [OURS]);
}

#[test]
fn the_plan_tells_of_a_reboot_and_of_swap_on_a_disk() {
    let machine = Machine::with(&["zramswap"]);
    assert!(
        !plan_text(&machine).contains("on a disk") && !plan_text(&machine).contains("is needed")
    );
    machine.turn_on("/dev/sda3");
    assert_says(
        plan_text(&machine),
        "stays on: /dev/sda3. Beside it, denseram offers only",
    );
    machine.forward().unwrap();
    assert_eq!(machine.in_use(), ["/dev/sda3", OURS]);
    assert_says(
        plan_text(&Machine::with(&["log2ram"])),
        "A reboot is needed: the old set-up keeps /var/log",
    );
}

#[test]
fn an_old_swap_file_is_never_touched() {
    let machine = Machine::with(&["dphys-swapfile"]);
    machine.write("/var/swap", "old pages");
    machine.forward().unwrap();
    assert_eq!(machine.read("/var/swap"), "old pages");
    assert_eq!(machine.read("/var/swap.denseram"), "denseram's pages");
}

#[test]
fn an_undo_keeps_what_the_user_has_changed_since() {
    const ARMBIAN: &str = "/etc/default/armbian-zram-config";
    let machine = Machine::with(&["armbian-zram-config"]);
    machine.forward().unwrap();
    machine.write(ARMBIAN, &(machine.read(ARMBIAN) + "MINE=1\n"));
    machine.write(DEFAULT_PATH, "[device.swap]\nlimit = \"1G\"\n");
    machine.write(PROGRAM, "a package's program");
    // Armbian's swap comes back only at a boot, so ours stays on.
    assert_says(&machine.undo().unwrap().until_reboot[0], "until a reboot");
    assert_eq!((machine.in_use(), machine.boot()), (vec![OURS], vec![ZRAM]));
    assert_eq!(machine.undo().unwrap().notes.len(), 2);
    assert_eq!(machine.read(ARMBIAN), "ENABLED=true\nMINE=1\n");
    assert_says(machine.read(DEFAULT_PATH), "1G");
    assert_eq!(machine.read(PROGRAM), "a package's program");
    assert_eq!(machine.boot(), [ZRAM]);
}

#[test]
fn a_configuration_that_is_written_while_switch_asks_is_kept() {
    let machine = Machine::with(&["zramswap"]);
    let plan = machine.plan().unwrap();
    machine.write(DEFAULT_PATH, "[device.mine]\n");
    let files = machine.files();
    assert_says(
        machine.switch().forward(&plan).unwrap_err(),
        "has changed since the plan",
    );
    assert_eq!(machine.files(), files);
}

#[test]
fn what_cannot_be_switched_safely_is_refused() {
    let refusal = |prepare: &dyn Fn(&Machine)| {
        let machine = Machine::with(&[]);
        prepare(&machine);
        machine.plan().err().unwrap().to_string()
    };
    let rule = "KERNEL==\"zram0\", ATTR{disksize}=\"1G\", RUN=\"/sbin/mkswap /dev/zram0\"\n";
    for (path, text, words) in [
        (DEFAULT_PATH, "[device.mine]\n", "settings of your own"),
        ("/etc/denseram.d/mine.toml", "", "denseram.d has settings"),
        (ENABLING_LINK, "", "enabled already"),
        (PROGRAM, "another release", "not this program"),
        ("/etc/udev/rules.d/99-zram.rules", rule, "udev rule"),
    ] {
        assert_says(refusal(&|machine| machine.write(path, text)), words);
    }
    assert_says(
        refusal(&|it| it.mask("/etc/systemd/system/denseram.service")),
        "is masked",
    );
    let by_hand = |machine: &Machine| {
        machine.write("/sys/block/zram0/disksize", "1073741824");
        machine.turn_on(ZRAM);
    };
    assert_says(refusal(&by_hand), "no tool that denseram knows");
    let trial = RunningDevice {
        name: "trial".into(),
        is_swap: true,
        is_configured: false,
        path: None,
    };
    assert_says(
        refusal(&|it| it.devices.borrow_mut().push(trial.clone())),
        "denseram remove trial",
    );
}

#[test]
fn a_record_of_format_1_is_undone_and_any_other_is_refused() {
    let fixture = include_str!("../../../tests/fixtures/formats/switch-1.json");
    let machine = Machine::with(&[]);
    machine.write("/etc/default/tool", "A=1\n");
    machine.write(DEFAULT_PATH, "old\n");
    let files = machine.files();
    machine.write("/etc/default/tool", "A=1\n\nSWAP=false\n");
    machine.write(DEFAULT_PATH, "new\n");
    machine.write(PROGRAM, "");
    machine.write("/etc/swap.denseram", "");
    machine
        .disk
        .link("/usr/bin/link".as_ref(), PROGRAM.as_ref())
        .unwrap();
    for (text, words) in [
        (r#"{"format": 2}"#, "has format 2"),
        (&fixture[..40], "is damaged"),
    ] {
        machine.write(record::PATH, text);
        assert_says(machine.undo().unwrap_err(), words);
    }
    machine.write(record::PATH, fixture);
    machine.undo().unwrap();
    assert_eq!(machine.files(), files);
}

#[test]
fn a_directory_that_could_not_start_at_the_next_boot_is_refused() {
    let machine = Machine::with(&["log2ram"]);
    machine.write("/etc/log2ram.conf", "SIZE=16M\n");
    machine.write("/var/log/large", &"x".repeat(24 << 20));
    assert_says(
        machine.plan().err().unwrap(),
        "holds 24 MiB, which does not fit",
    );

    fs::rename(
        machine.disk.at("/var/log"),
        machine.disk.at("/var/.log-backup_asd"),
    )
    .unwrap();
    machine
        .disk
        .link("/var/log".as_ref(), "/absent".as_ref())
        .unwrap();
    assert_says(machine.plan().err().unwrap(), "`systemctl stop asd`");
}

#[test]
fn an_undo_names_a_journal_that_a_power_cut_has_left() {
    let machine = Machine::with(&["log2ram"]);
    machine.forward().unwrap();
    machine.boot();
    machine.write("/var/log/.denseram-sync/log", "");
    assert!(machine.undo().unwrap().notes.is_empty());
    machine.boot();
    assert_says(
        &machine.undo().unwrap().notes[0],
        "/var/log/.denseram-sync is left",
    );
}
