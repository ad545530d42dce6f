//! A minimal generic netlink client: it sends one request at a time, and waits for the reply.

use std::io;
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const HEADER: usize = size_of::<libc::nlmsghdr>();
const GENERIC_HEADER: usize = size_of::<libc::genlmsghdr>();

/// Encodes an attribute, with its header and padding. A message's body is a sequence of attributes.
pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = 4 + value.len();
    let mut bytes = [&(length as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(length.next_multiple_of(4), 0);
    bytes
}

pub fn nested(kind: u16, attributes: &[u8]) -> Vec<u8> {
    attribute(kind | libc::NLA_F_NESTED as u16, attributes)
}

fn find(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let [a, b, c, d] = *attributes.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b])).max(4);
        if u16::from_ne_bytes([c, d]) == wanted {
            return attributes.get(4..length);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}

pub struct Family {
    socket: OwnedFd,
    id: u16,
}

impl Family {
    /// Looks up a netlink family. Fails with `NotFound` if the kernel has no family with that name.
    pub fn open(name: &std::ffi::CStr) -> io::Result<Self> {
        let socket = net::socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            Some(net::netlink::GENERIC),
        )?;
        let controller = Self {
            socket,
            id: libc::GENL_ID_CTRL as u16,
        };
        let name = attribute(libc::CTRL_ATTR_FAMILY_NAME as u16, name.to_bytes_with_nul());
        let reply = controller.request(libc::CTRL_CMD_GETFAMILY as u8, &name)?;
        let id = find(&reply, libc::CTRL_ATTR_FAMILY_ID as u16).and_then(<[u8]>::first_chunk);
        let id = u16::from_ne_bytes(*id.ok_or(io::ErrorKind::InvalidData)?);
        Ok(Self { id, ..controller })
    }

    /// Sends a command, and returns the reply's attributes. They are empty if the kernel only acknowledged
    /// it.
    pub fn request(&self, command: u8, attributes: &[u8]) -> io::Result<Vec<u8>> {
        const VERSION: u8 = 1;
        let length = (HEADER + GENERIC_HEADER + attributes.len()) as u32;
        let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16;
        let message = [
            &length.to_ne_bytes()[..],
            &self.id.to_ne_bytes(),
            &flags.to_ne_bytes(),
            &[0; 8],
            &[command, VERSION, 0, 0],
            attributes,
        ];
        net::send(&self.socket, &message.concat(), SendFlags::empty())?;
        let (mut reply, mut buffer) = (Vec::new(), [0; 4096]);
        loop {
            let receive = || net::recv(&self.socket, &mut buffer, RecvFlags::empty());
            let (length, _) = rustix::io::retry_on_intr(receive)?;
            let (header, body) = buffer[..length]
                .split_at_checked(HEADER)
                .ok_or(io::ErrorKind::InvalidData)?;
            // The acknowledgement comes last, as an NLMSG_ERROR message whose error is 0 on success.
            if header[4..6] != (libc::NLMSG_ERROR as u16).to_ne_bytes() {
                reply = body.get(GENERIC_HEADER..).unwrap_or_default().to_vec();
                continue;
            }
            return match i32::from_ne_bytes(*body.first_chunk().ok_or(io::ErrorKind::InvalidData)?)
            {
                0 => Ok(reply),
                error => Err(io::Error::from_raw_os_error(-error)),
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn open_finds_an_existing_family_and_rejects_an_unknown_one() {
        assert_eq!(
            Family::open(c"nlctrl").unwrap().id,
            libc::GENL_ID_CTRL as u16
        );
        let missing = Family::open(c"no-such-family").err().unwrap();
        assert_eq!(missing.kind(), io::ErrorKind::NotFound);
    }
}
