//! One connection of s2n-tls, which reads its records from memory and writes them there.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::io::{self, IoSlice, IoSliceMut};
use std::ops::Range;
use std::rc::Rc;
use std::sync::LazyLock;
use std::task::{Context, Poll, ready};

use forebay_net::Stream;
use s2n_tls::config::Config;
use s2n_tls::connection::Connection;
use s2n_tls::enums::{Blinding, Mode, PskHmac};
use s2n_tls::error::Error;
use s2n_tls::security::Policy;

use crate::security::psk::Psk;

const INPUT_BYTES: usize = 64 << 10;

/// TLS 1.3 alone, and no certificate to show or to trust: only a pre-shared key completes a handshake.
static CONFIG: LazyLock<Config> = LazyLock::new(|| {
    let build = || {
        let mut builder = Config::builder();
        builder
            .with_system_certs(false)?
            .set_security_policy(&Policy::from_version("AWS-CRT-SDK-TLSv1.3")?)?;
        builder.build()
    };
    build().expect("the library has this policy")
});

struct Records {
    input: Box<[u8]>,
    unread: Range<usize>,
    output: Vec<u8>,
    sent: usize,
}

pub(super) struct Session {
    /// Points at `records`, so it is dropped first.
    connection: Connection,
    records: Rc<RefCell<Records>>,
}

fn failure(error: Error) -> io::Error {
    io::Error::other(format!("TLS: {}", error.message()))
}

impl Session {
    pub fn new(mode: Mode, psk: &Psk) -> io::Result<Self> {
        let records =
            Records { input: vec![0; INPUT_BYTES].into(), unread: 0..0, output: Vec::new(), sent: 0 };
        let mut this = Self { connection: Connection::new(mode), records: Rc::new(RefCell::new(records)) };
        this.configure(psk).map_err(failure)?;
        Ok(this)
    }

    fn configure(&mut self, psk: &Psk) -> Result<(), Error> {
        let mut key = s2n_tls::psk::Psk::builder()?;
        key.set_identity(psk.identity.as_bytes())?.set_secret(&psk.secret)?;
        key.set_hmac(if psk.is_sha384 { PskHmac::SHA384 } else { PskHmac::SHA256 })?;
        // Left to itself, the library would put the reactor to sleep for seconds after a bad record.
        self.connection
            .set_config(CONFIG.clone())?
            .set_blinding(Blinding::SelfService)?
            .prefer_throughput()?;
        self.connection.set_receive_callback(Some(receive))?.set_send_callback(Some(send))?;
        let context = Rc::as_ptr(&self.records).cast_mut().cast();
        // SAFETY: the records stay at this address for longer than the connection lives, and their `Rc`
        // keeps both on one thread.
        unsafe { self.connection.set_receive_context(context)?.set_send_context(context)? };
        self.connection.append_psk(&key.build()?)
    }

    /// Gives a new session what has been read on its behalf.
    pub fn preload(&mut self, bytes: &[u8]) {
        let records = &mut *self.records.borrow_mut();
        records.unread = 0..bytes.len();
        records.input[..bytes.len()].copy_from_slice(bytes);
    }

    /// Here and in [`Self::decrypt`], pending means that all input has been used. No waker is involved.
    pub fn negotiate(&mut self) -> Poll<io::Result<()>> {
        ready!(self.connection.poll_negotiate()).map_err(failure)?;
        Poll::Ready(match self.connection.negotiated_psk_identity_length().map_err(failure)? {
            0 => Err(io::Error::other("TLS: the peer has not used the pre-shared key")),
            _ => Ok(()),
        })
    }

    pub fn cipher_suite(&self) -> io::Result<String> {
        self.connection.cipher_suite().map(String::from).map_err(failure)
    }

    /// Zero means that the peer has finished sending.
    pub fn decrypt(&mut self, plaintext: &mut [u8]) -> Poll<io::Result<usize>> {
        self.connection.poll_recv(plaintext).map_err(failure)
    }

    /// Adds records for all of `plaintext` to the output, which takes any amount.
    pub fn encrypt(&mut self, plaintext: &[u8]) -> io::Result<()> {
        match self.connection.poll_send(plaintext).map_err(failure)? {
            Poll::Ready(len) if len == plaintext.len() => Ok(()),
            _ => Err(io::Error::other("TLS: a record could not be written")),
        }
    }

    /// Adds the record that says that no more follow, if the session is still sound.
    pub fn say_goodbye(&mut self) {
        let _ = self.connection.poll_shutdown_send();
    }

    /// Reads more input, once all has been used. Zero means that the peer has finished sending.
    pub fn poll_fill(&mut self, cx: &mut Context<'_>, stream: &dyn Stream) -> Poll<io::Result<usize>> {
        let Records { input, unread, .. } = &mut *self.records.borrow_mut();
        if Range::is_empty(unread) {
            *unread = 0..ready!(stream.poll_read(cx, &mut [IoSliceMut::new(input)]))?;
        }
        Poll::Ready(Ok(unread.len()))
    }

    /// Sends all output.
    pub fn poll_flush(&mut self, cx: &mut Context<'_>, stream: &dyn Stream) -> Poll<io::Result<()>> {
        let Records { output, sent, .. } = &mut *self.records.borrow_mut();
        while *sent < output.len() {
            *sent += ready!(stream.poll_write(cx, &[IoSlice::new(&output[*sent..])]))?;
        }
        output.clear();
        *sent = 0;
        Poll::Ready(Ok(()))
    }
}

unsafe extern "C" fn receive(context: *mut c_void, buf: *mut u8, room: u32) -> c_int {
    // SAFETY: `configure` set the context, and the session that owns it is calling the library.
    let Records { input, unread, .. } = &mut *unsafe { &*context.cast::<RefCell<Records>>() }.borrow_mut();
    let len = unread.len().min(room as usize);
    if len == 0 {
        // SAFETY: this is the calling thread's own `errno`.
        unsafe { *libc::__errno_location() = libc::EWOULDBLOCK };
        return -1;
    }
    // SAFETY: the library gives a buffer of its own with so much room.
    unsafe { buf.copy_from_nonoverlapping(input[unread.start..][..len].as_ptr(), len) };
    unread.start += len;
    len as c_int
}

unsafe extern "C" fn send(context: *mut c_void, buf: *const u8, len: u32) -> c_int {
    // SAFETY: the context is as in `receive`.
    let records = unsafe { &*context.cast::<RefCell<Records>>() };
    // SAFETY: the library gives so many bytes.
    let bytes = unsafe { std::slice::from_raw_parts(buf, len as usize) };
    records.borrow_mut().output.extend_from_slice(bytes);
    len as c_int
}
