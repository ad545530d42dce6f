//! An NBD server that needs no privileges.
//!
//! Each client has its own threads and buffers, so a stalled client delays no other. A long request is split
//! into pieces that fit those buffers, and several threads can work on its pieces at once.

mod batch;
mod channel;
mod connection;
mod deferred;
mod endpoint;
mod handover;
mod handshake;
mod negotiated;
mod options;
mod peers;
mod read_buffer;
mod reader;
mod request;
mod server;
mod shared;
mod socket;
#[cfg(test)]
mod tests;
mod thread;
mod writer;

use std::os::fd::OwnedFd;

pub use self::endpoint::Endpoint;
use self::server::NbdExportServer;
use crate::footprint::RouteFootprint;
use crate::frontend::{CreatedRoute, Frontend, Server, Startup, Teardown};
use crate::parameters::RouteParameters;
use crate::route::{ExportAddress, Route};

/// Listens at a socket path or HOST:PORT.
pub fn create(address: &str) -> anyhow::Result<CreatedRoute> {
    let listening = Endpoint::parse(address)
        .map_err(anyhow::Error::msg)?
        .listen()?;
    Ok(CreatedRoute {
        journal: None,
        route: Route::Nbd(ExportAddress(listening.path)),
        fd: listening.socket,
        address: listening.uri,
        publishing: None,
        warning: listening.warning,
    })
}

impl Frontend for ExportAddress {
    fn name(&self) -> &'static str {
        "nbd"
    }

    fn is_block_device(&self) -> bool {
        false
    }

    /// Allows for one busy client. Any further threads show up in the worker's own measurements of its
    /// memory.
    fn footprint(&self, _: RouteParameters) -> RouteFootprint {
        RouteFootprint {
            threads: 2,
            buffer_bytes: (shared::LARGE_BUFFERS * batch::LARGE_BUFFER) as u64,
        }
    }

    fn start(&self, startup: Startup) -> anyhow::Result<Box<dyn Server>> {
        let adopted = handover::receive(startup.mailbox);
        Ok(Box::new(NbdExportServer::start(
            startup.export,
            startup.name,
            startup.fd,
            adopted,
        )?))
    }

    fn publish(&self, _: RouteParameters, _: Option<OwnedFd>) -> anyhow::Result<Option<String>> {
        Ok(None)
    }

    fn tear_down(&self, teardown: &Teardown) -> anyhow::Result<()> {
        (teardown.end_processes)()?;
        // Remove the socket only if it is abandoned: another server may have taken the path since ours died.
        self.0
            .as_deref()
            .inspect(|path| drop(endpoint::remove_abandoned(path)));
        Ok(())
    }

    fn unlink(&self) {
        self.0
            .as_ref()
            .inspect(|path| drop(std::fs::remove_file(path)));
    }
}
