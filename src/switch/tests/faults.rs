//! Makes each step of a switch and of an undo fail, and cuts the power at each step.

use super::machine::{Machine, OURS};

/// The old tools, and what is in use after a boot with denseram in their place.
const SET_UPS: [(&[&str], &[&str]); 6] = [
    (&[], &[OURS]),
    (&["zram-generator"], &[OURS]),
    (&["zramswap", "log2ram"], &[OURS, "denseram"]),
    (&["log2ram"], &["denseram"]),
    (&["armbian-zram-config"], &[OURS]),
    (&["dphys-swapfile"], &[OURS]),
];

/// Calls `trial` with a new machine for each set-up and each step, until `trial` does not reach that step.
fn at_each_step(trial: impl Fn(&Machine, usize, &[&str]) -> usize) {
    for (tools, new) in SET_UPS {
        let reached = (0..).take_while(|&step| trial(&Machine::with(tools), step, new) > step);
        assert!(reached.count() > 10, "{tools:?}");
    }
}

/// Undoes the switch as a user would, with the reboot that it may ask for.
fn undo_fully(machine: &Machine) {
    if !machine.undo().unwrap().until_reboot.is_empty() {
        machine.boot();
        assert_eq!(machine.undo().unwrap().until_reboot, [""; 0]);
    }
}

#[test]
fn a_power_cut_at_any_step_of_a_switch_leaves_the_old_set_up_or_the_new_one() {
    at_each_step(|machine, step, new| {
        let (old, files) = (machine.in_use(), machine.files());
        machine.fail(step..usize::MAX);
        let succeeded = machine.forward().is_ok();
        let (reached, is_committed) = (machine.steps.get(), machine.switch().is_committed());
        assert!(is_committed || !succeeded);
        assert_eq!(
            machine.boot(),
            if is_committed { new } else { &old },
            "step {step}"
        );
        undo_fully(machine);
        assert_eq!(machine.files(), files, "step {step}");
        assert_eq!(machine.boot(), old, "step {step}");
        reached
    });
}

#[test]
fn a_step_that_fails_puts_everything_back_or_leaves_a_working_switch() {
    at_each_step(|machine, step, new| {
        let (old, files) = (machine.in_use(), machine.files());
        machine.fail(step..step + 1);
        let (outcome, reached) = (machine.forward(), machine.steps.get());
        match outcome {
            Err(error) => {
                assert!(error.to_string().ends_with("is as it was."), "{error}");
                assert_eq!(
                    (machine.in_use(), machine.files()),
                    (old, files),
                    "step {step}"
                );
            }
            Ok(outcome) => {
                assert!(
                    machine.in_use() == new || !outcome.until_reboot.is_empty(),
                    "step {step}"
                );
                assert_eq!(machine.boot(), new, "step {step}");
            }
        }
        reached
    });
}

#[test]
fn a_power_cut_at_any_step_of_an_undo_leaves_the_old_set_up_or_the_new_one() {
    for is_rebooted in [false, true] {
        for (tools, new) in SET_UPS {
            for step in 0.. {
                let machine = Machine::with(tools);
                let (old, files) = (machine.in_use(), machine.files());
                let had_swap = !machine.swaps.borrow().is_empty();
                machine.forward().unwrap();
                if is_rebooted {
                    machine.boot();
                }
                machine.fail(step..usize::MAX);
                let succeeded = machine.undo().is_ok();
                let (reached, is_committed) =
                    (machine.steps.get(), machine.switch().is_committed());
                assert!(!is_committed || !succeeded);
                assert_eq!(!machine.swaps.borrow().is_empty() && had_swap, had_swap);
                let expected = if is_committed { new } else { &old };
                assert_eq!(machine.boot(), expected, "{tools:?}, step {step}");
                undo_fully(&machine);
                assert_eq!(machine.files(), files, "{tools:?}, step {step}");
                if reached <= step {
                    break;
                }
            }
        }
    }
}
