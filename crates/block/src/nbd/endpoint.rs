//! Parses the address of an NBD export, and listens on it.

use std::fmt::Write;
use std::fs;
use std::net::{Ipv6Addr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

/// The longest socket path, in bytes: what fits in `sun_path` with the final NUL that most clients need.
const MAX_PATH_BYTES: usize = 107;
const BACKLOG: i32 = 128;

/// An address as the user named it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Endpoint {
    /// The absolute path of a Unix socket.
    Unix(PathBuf),
    /// A host name or address, and a port; 0 lets the kernel choose.
    Tcp(String, u16),
}

/// A socket that clients can connect to.
#[derive(Debug)]
pub struct Listening {
    /// The listening socket.
    pub socket: OwnedFd,
    /// The URI to give to an NBD client.
    pub uri: String,
    /// The socket file, which must be removed when the device ends. `None` for TCP.
    pub path: Option<PathBuf>,
    /// A warning for the user, if other machines can reach the socket.
    pub warning: Option<String>,
}

impl Endpoint {
    /// Parses a socket path or HOST:PORT. Text that has a colon and no slash is taken as HOST:PORT.
    pub fn parse(text: &str) -> Result<Self, String> {
        let refuse = |why: &str| format!("{text:?} is not a socket path or HOST:PORT: {why}");
        let uri = |(scheme, _): (&str, _)| !scheme.contains('/');
        if text.split_once("://").is_some_and(uri) {
            return Err(refuse("give the path or address alone, not a URI"));
        }
        match text.rsplit_once(':') {
            Some((host, port)) if !text.contains('/') => Self::tcp(host, port).map_err(refuse),
            _ => Self::unix(text).map_err(|why| refuse(&why)),
        }
    }

    fn tcp(host: &str, port: &str) -> Result<Self, &'static str> {
        let bracketed = host.strip_prefix('[').and_then(|h| h.strip_suffix(']'));
        let host = match bracketed {
            Some(address) if address.parse::<Ipv6Addr>().is_ok() => address,
            _ if host.is_empty() => return Err("name the host too, as in 127.0.0.1:10809"),
            _ if host.contains([':', '[', ']']) => {
                return Err("write an IPv6 address and its port as in [::1]:10809");
            }
            _ => host,
        };
        let port = port.parse().or(Err("a port is a number from 0 to 65535"))?;
        Ok(Self::Tcp(host.into(), port))
    }

    fn unix(text: &str) -> Result<Self, String> {
        if text.is_empty() || text.ends_with('/') {
            return Err("name a file, as in ./disk.sock".into());
        }
        if text.parse::<u16>().is_ok() {
            return Err(format!(
                "write 127.0.0.1:{text} for a port, or ./{text} for a file"
            ));
        }
        let path = std::path::absolute(text).map_err(|error| error.to_string())?;
        match path.as_os_str().len() {
            ..=MAX_PATH_BYTES => Ok(Self::Unix(path)),
            length => Err(format!(
                "its full path is too long, {length} bytes where a socket's can have \
                 {MAX_PATH_BYTES}; choose a shorter one"
            )),
        }
    }

    /// Binds and listens. If the path already exists, it is replaced only if it is a socket that no process
    /// holds.
    pub fn listen(&self) -> anyhow::Result<Listening> {
        match self {
            Self::Unix(path) => {
                listen_unix(path).with_context(|| format!("cannot listen on {}", path.display()))
            }
            Self::Tcp(host, port) => listen_tcp(host, *port)
                .with_context(|| format!("cannot listen on port {port} of {host}")),
        }
    }
}

fn listen_tcp(host: &str, port: u16) -> anyhow::Result<Listening> {
    let addresses = std::net::ToSocketAddrs::to_socket_addrs(&(host, port))?;
    let mut bound = Err(Errno::ADDRNOTAVAIL);
    for address in addresses {
        bound = bind_tcp(address);
        // If the port is taken, fail instead of trying the host's next address. Clients try the addresses in
        // the same order, and would reach the other server first.
        if !matches!(bound, Err(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT)) {
            break;
        }
    }
    let listener = TcpListener::from(match bound {
        Err(Errno::ADDRINUSE) => bail!("it is in use; choose another port, or 0 for any free one"),
        Err(Errno::ADDRNOTAVAIL) => bail!("this machine has no such address; try 127.0.0.1"),
        Err(Errno::ACCESS) => bail!("low ports need root; choose one from 1024 up"),
        bound => bound?,
    });
    let address = listener.local_addr()?;
    let warning = (!address.ip().to_canonical().is_loopback()).then(|| {
        format!(
            "this NBD export has no authentication and no encryption: anyone who can reach \
             {address} can read and change its data"
        )
    });
    Ok(Listening {
        socket: listener.into(),
        uri: format!("nbd://{address}"),
        path: None,
        warning,
    })
}

fn bind_tcp(address: std::net::SocketAddr) -> Result<OwnedFd, Errno> {
    let socket = if address.is_ipv4() {
        new_socket(AddressFamily::INET, SocketType::STREAM)?
    } else {
        let socket = new_socket(AddressFamily::INET6, SocketType::STREAM)?;
        // Otherwise [::] would listen on every IPv4 address too.
        net::sockopt::set_ipv6_v6only(&socket, true)?;
        socket
    };
    net::sockopt::set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, BACKLOG)?;
    Ok(socket)
}

fn listen_unix(path: &Path) -> anyhow::Result<Listening> {
    let address = SocketAddrUnix::new(path)?;
    let socket = new_socket(AddressFamily::UNIX, SocketType::STREAM)?;
    // `bind` creates the file with the socket's mode, so other users never have access, even briefly.
    rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    let mut bound = net::bind(&socket, &address);
    if bound == Err(Errno::ADDRINUSE) {
        remove_abandoned(path)?;
        bound = net::bind(&socket, &address);
    }
    match bound {
        Err(Errno::NOENT) => bail!("its directory does not exist; create that first"),
        Err(Errno::ACCESS) => bail!("permission denied; choose a directory that you can write to"),
        bound => bound?,
    }
    net::listen(&socket, BACKLOG)?;
    Ok(Listening {
        socket,
        uri: format!("nbd+unix:///?socket={}", percent_encoded(path)),
        path: Some(path.into()),
        warning: None,
    })
}

/// Removes `path` if it is a socket that no process holds. Fails for anything else.
pub(super) fn remove_abandoned(path: &Path) -> anyhow::Result<()> {
    if !fs::symlink_metadata(path)?.file_type().is_socket() {
        bail!("it exists and is not a socket; remove it or choose another path");
    }
    // Probe with a datagram socket. A live stream socket then gives EPROTOTYPE, even before it listens, and
    // its server sees no connection.
    let probe = new_socket(AddressFamily::UNIX, SocketType::DGRAM)?;
    match net::connect(&probe, &SocketAddrUnix::new(path)?) {
        Err(Errno::CONNREFUSED) => Ok(fs::remove_file(path)?),
        _ => bail!("the socket is in use; stop its server or choose another path"),
    }
}

fn new_socket(family: AddressFamily, kind: SocketType) -> Result<OwnedFd, Errno> {
    net::socket_with(family, kind, SocketFlags::CLOEXEC, None)
}

fn percent_encoded(path: &Path) -> String {
    let mut text = String::new();
    for &byte in path.as_os_str().as_bytes() {
        if byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte) {
            text.push(byte.into());
        } else {
            let _ = write!(text, "%{byte:02X}");
        }
    }
    text
}
