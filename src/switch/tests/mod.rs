//! Tests of `switch` on an imitated machine. `tools/tests/boot --switch` tries it under real systemd.

mod faults;
mod machine;
mod plans;
