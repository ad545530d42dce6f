//! Puts a device's status together, from its worker's reply and from what only a command can see. Nothing here
//! changes the device.

use denseram_linux::{cgroup, segments};

use crate::client::{self, ask_status, load};
use crate::daemon::registry::RegistryEntry;
use crate::daemon::status::Status;
use crate::sleep::pause;
use crate::{command_lock, file_system, persist, swap_share};

/// The status of a device. This normally takes no lock, so that monitoring works during a long `remove`. It
/// waits for the command lock only if the device seems to be half created or half removed.
pub fn status(name: &str) -> anyhow::Result<Status> {
    let entry = RegistryEntry::new(name)?;
    let read = || anyhow::Ok((load(&entry)?, ask_status(&entry)?));
    let (record, mut status) = match read() {
        Err(_) if entry.path("command").exists() || entry.has_ended() => {
            command_lock::lock_to_read(name).and_then(|_command| read())?
        }
        read => read?,
    };
    status
        .warnings
        .extend(swap_share::warning(&record, &status));
    status.warnings.extend(pause::is_paused(&record).then(|| {
        "its swap is off for a hibernation; if none is under way, run `denseram sleep resume-swap`".into()
    }));
    status.space = file_system::space(&record);
    status.warnings.extend(file_system::space_warning(&status));
    status.warnings.extend(record.replaced.as_ref().map(|_| {
        format!(
            "its file system refuses writes until `denseram recover {name}` has mounted it again"
        )
    }));
    if record.kept.is_some() {
        let (persist, warnings) = persist::status(&record);
        status.persist = Some(persist);
        status.warnings.extend(warnings);
    }
    status.cgroup = cgroup::path_of(&status.keeper_pid.to_string());
    status.device = record.device;
    Ok(status)
}

/// A partial status for a device whose processes have died and whose data is still in RAM. `None` for any
/// other device.
pub fn status_while_dead(name: &str) -> Option<Status> {
    let entry = RegistryEntry::new(name)
        .ok()
        .filter(RegistryEntry::has_ended)?;
    let record = entry.load().ok()??;
    let state = client::lasting_state(&record)?;
    let region = &state.0;
    let segment = segments::lasting()
        .into_iter()
        .find(|it| it.id == record.region)?;
    Some(Status {
        attach: record.route.frontend().name().into(),
        usage: record.usage.name().into(),
        algorithm: region.algorithm().to_string(),
        size_bytes: state.capacity(),
        limit_bytes: region.limit(),
        memory_bytes: segment.resident_bytes,
        warnings: vec![client::ended(&entry).to_string()],
        name: record.name,
        device: record.device,
        ..Status::default()
    })
}
