//! The PROXY protocol, versions 1 and 2.

use std::io;
use std::net::IpAddr;

use ppp::{v1, v2};
use tokio::io::{AsyncRead, AsyncReadExt};

/// The shortest and longest header of version 1.
const V1_LENGTHS: (usize, usize) = (15, 107);

/// Reads the header and not a byte more. `None` is a connection of the proxy's own, such as a
/// health check.
pub async fn read_proxy_header(
    socket: &mut (impl AsyncRead + Unpin),
) -> io::Result<Option<IpAddr>> {
    let invalid = || {
        io::Error::new(
            io::ErrorKind::InvalidData,
            "the connection does not start with a valid PROXY header",
        )
    };
    let mut header = vec![0; V1_LENGTHS.0];
    socket.read_exact(&mut header).await?;
    if header.starts_with(b"PROXY ") {
        while !header.ends_with(b"\r\n") && header.len() < V1_LENGTHS.1 {
            header.push(socket.read_u8().await?);
        }
        return Ok(
            match v1::Header::try_from(&header[..])
                .map_err(|_| invalid())?
                .addresses
            {
                v1::Addresses::Tcp4(addresses) => Some(addresses.source_address.into()),
                v1::Addresses::Tcp6(addresses) => Some(addresses.source_address.into()),
                v1::Addresses::Unknown => None,
            },
        );
    }
    if !header.starts_with(v2::PROTOCOL_PREFIX) {
        return Err(invalid());
    }
    header.push(socket.read_u8().await?);
    let length = u16::from_be_bytes([header[14], header[15]]);
    socket.take(length.into()).read_to_end(&mut header).await?;
    let header = v2::Header::try_from(&header[..]).map_err(|_| invalid())?;
    Ok(match (header.command, header.addresses) {
        (v2::Command::Proxy, v2::Addresses::IPv4(addresses)) => {
            Some(addresses.source_address.into())
        }
        (v2::Command::Proxy, v2::Addresses::IPv6(addresses)) => {
            Some(addresses.source_address.into())
        }
        _ => None,
    })
}
