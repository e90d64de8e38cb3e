//! The client's end of the shared-memory link.

use std::io::{self, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::unix::net::UnixStream;
use std::path::Path;

use forebay_queue::Layout;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};

use crate::{Error, Mapping, PATIENCE};

/// The attachment lasts as long as this. Dropping it waits for the service to drain.
pub struct SharedMemory {
    stream: UnixStream,
    mapping: Mapping,
}

impl SharedMemory {
    /// The rings, and after them the staging memory.
    pub fn mapping(&self) -> &Mapping {
        &self.mapping
    }

    /// Trades `token` for the memory.
    pub(crate) fn receive(path: &Path, token: &[u8], layout: Layout) -> Result<Self, Error> {
        let exchange = || {
            let mut stream = UnixStream::connect(path)?;
            stream.set_read_timeout(Some(PATIENCE))?;
            stream.write_all(token)?;
            let mut text = [0; 512];
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut ancillary = RecvAncillaryBuffer::new(&mut space);
            let receive = || {
                rustix::net::recvmsg(
                    &stream,
                    &mut [IoSliceMut::new(&mut text)],
                    &mut ancillary,
                    RecvFlags::CMSG_CLOEXEC,
                )
            };
            let len = rustix::io::retry_on_intr(receive)?.bytes;
            let fd = ancillary.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
                _ => None,
            });
            match fd {
                Some(fd) => Ok(Ok(Self {
                    stream,
                    mapping: Mapping::of_file(&fd, layout.ring_bytes() + layout.staging_bytes())?,
                })),
                None if len > 1 => Ok(Err(Error::Refused(String::from_utf8_lossy(&text[..len]).into()))),
                None => Err(io::ErrorKind::UnexpectedEof.into()),
            }
        };
        exchange().map_err(|error| Error::Link(path.into(), error))?
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // If the service is gone or stuck there is nobody to tell, and its mapping is its own.
        if self.stream.shutdown(std::net::Shutdown::Write).is_ok() {
            let _ = io::copy(&mut self.stream, &mut io::sink());
        }
    }
}
