//! The socket between an importer and an exporter, and its messages.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::Timeout;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown, SocketAddrUnix, SocketFlags,
    SocketType,
};

use crate::contract::sharing::Piece;
use crate::error::{Error, ErrorKind};
use crate::sync::process::Maker;

/// How long an importer waits for an answer. A socket stays open after its exporter has died, for as
/// long as a child of that lives.
const PATIENCE: Duration = Duration::from_secs(5);

/// What a message is. A request's first number is an export.
pub(super) mod kind {
    /// Keeps a block from reuse. The answer has the addresses of the block, and of the pieces around it.
    pub(in crate::sharing) const OPEN: u64 = 1;
    /// The answer has pieces from the address in the second number on, at most as many as the third.
    pub(in crate::sharing) const PIECES: u64 = 2;
    pub(in crate::sharing) const CLOSE: u64 = 3;
    pub(in crate::sharing) const ANSWER: u64 = 4;
    pub(in crate::sharing) const STALE: u64 = 5;
    /// The bytes say why.
    pub(in crate::sharing) const FAILED: u64 = 6;
}

/// The most pieces in a message. Each has a descriptor, of which a process often has only 1,024.
pub(super) const BATCH: usize = 64;
const WORDS: usize = 5;
/// A piece starts with its addresses, the number of its bytes, and whether it has a descriptor.
const PIECE_WORDS: usize = 4;
const MAX_MESSAGE: usize = 8 * WORDS + BATCH * (8 * PIECE_WORDS + Piece::MAX_BYTES);

#[derive(Default)]
pub(super) struct Message {
    pub(super) kind: u64,
    pub(super) numbers: [u64; WORDS - 1],
    pub(super) bytes: Vec<u8>,
    pub(super) descriptors: Vec<OwnedFd>,
}

impl Message {
    pub(super) fn new(kind: u64, numbers: [u64; WORDS - 1]) -> Self {
        Self { kind, numbers, ..Self::default() }
    }

    pub(super) fn add_piece(&mut self, Piece { addresses, bytes, descriptor }: Piece) {
        let words = [addresses.start, addresses.end, bytes.len(), descriptor.is_some().into()];
        self.bytes.extend(words.into_iter().flat_map(|word| (word as u64).to_le_bytes()));
        self.bytes.extend(bytes);
        self.descriptors.extend(descriptor);
    }

    /// The pieces that were added, as far as they are whole.
    pub(super) fn into_pieces(self) -> Vec<Piece> {
        let (mut rest, mut descriptors) = (&self.bytes[..], self.descriptors.into_iter());
        let next = || {
            let (words, after) = split_words::<PIECE_WORDS>(rest)?;
            let [start, end, length, has_descriptor] = words.map(|word| word as usize);
            let bytes;
            (bytes, rest) = after.split_at_checked(length)?;
            let descriptor = if has_descriptor != 0 { Some(descriptors.next()?) } else { None };
            Some(Piece::new(start..end, bytes.into(), descriptor))
        };
        std::iter::from_fn(next).collect()
    }
}

fn split_words<const N: usize>(bytes: &[u8]) -> Option<([u64; N], &[u8])> {
    let (words, rest) = bytes.split_at_checked(8 * N)?;
    Some((std::array::from_fn(|index| u64::from_le_bytes(words.as_chunks().0[index])), rest))
}

/// Whether a message was lost because this process had no room for its descriptors.
pub(super) fn lacks_descriptors(error: &Error) -> bool {
    error.kind() == ErrorKind::Io && error.code() == Some(Errno::MFILE.raw_os_error().into())
}

fn failed(error: Errno) -> Error {
    Error::new(ErrorKind::Io, format!("the socket for sharing failed: {}", error.kind()))
        .with_code(error.raw_os_error().into())
}

pub(super) fn random_number() -> Result<u64, Error> {
    let mut bytes = [0; 8];
    retry_on_intr(|| rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()))
        .map_err(failed)?;
    Ok(u64::from_le_bytes(bytes))
}

/// A socket whose name is in no file system, so that nothing is left behind.
pub(super) struct Socket(OwnedFd, Maker);

impl Socket {
    fn new(exporter: u64) -> Result<(Self, SocketAddrUnix), Errno> {
        let socket = net::socket_with(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        Ok((
            Self(socket, Maker::this_process()),
            SocketAddrUnix::new_abstract_name(format!("subpool-{exporter:016x}").as_bytes())?,
        ))
    }

    pub(super) fn listen(exporter: u64) -> Result<Self, Error> {
        let (socket, name) = Self::new(exporter).map_err(failed)?;
        net::bind(&socket.0, &name).and_then(|()| net::listen(&socket.0, 128)).map_err(failed)?;
        Ok(socket)
    }

    /// The next connection, or `None` once the socket has been shut.
    pub(super) fn accept(&self) -> Option<Result<Self, Error>> {
        match retry_on_intr(|| net::accept_with(&self.0, SocketFlags::CLOEXEC)) {
            Err(Errno::INVAL) => None,
            accepted => Some(accepted.map(|peer| Self(peer, self.1)).map_err(failed)),
        }
    }

    pub(super) fn shut(&self) {
        if !self.1.is_parent() {
            let _ = net::shutdown(&self.0, Shutdown::Both);
        }
    }

    pub(super) fn connect(exporter: u64) -> Result<Self, Error> {
        let (socket, name) = Self::new(exporter).map_err(failed)?;
        for direction in [Timeout::Send, Timeout::Recv] {
            net::sockopt::set_socket_timeout(&socket.0, direction, Some(PATIENCE))
                .map_err(failed)?;
        }
        retry_on_intr(|| net::connect(&socket.0, &name)).map_err(|error| match error {
            Errno::CONNREFUSED => Error::new(
                ErrorKind::InvalidHandle,
                "the handle's exporter has gone, or is on another machine or network namespace",
            ),
            error => failed(error),
        })?;
        match socket.is_same_user() {
            true => Ok(socket),
            false => {
                Err(Error::new(ErrorKind::InvalidHandle, "the handle's exporter is another user's"))
            }
        }
    }

    pub(super) fn is_parents(&self) -> bool {
        self.1.is_parent()
    }

    pub(super) fn is_same_user(&self) -> bool {
        net::sockopt::socket_peercred(&self.0)
            .is_ok_and(|peer| peer.uid == rustix::process::geteuid())
    }

    pub(super) fn send(&self, message: &Message) -> Result<(), Error> {
        if self.1.is_parent() {
            return Err(Error::new(ErrorKind::Unsupported, "the socket is the parent process's"));
        }
        let words = [message.kind].into_iter().chain(message.numbers);
        let bytes: Vec<_> = words
            .flat_map(u64::to_le_bytes)
            .chain(message.bytes.iter().copied())
            .take(MAX_MESSAGE)
            .collect();
        let descriptors: Vec<_> = message.descriptors.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(BATCH))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(&descriptors));
        }
        retry_on_intr(|| {
            net::sendmsg(&self.0, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL)
        })
        .map(drop)
        .map_err(failed)
    }

    /// The next message, or `None` once the other end has gone.
    pub(super) fn receive(&self) -> Result<Option<Message>, Error> {
        let (mut bytes, mut space) =
            (vec![0; MAX_MESSAGE], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(BATCH))]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let receive = || {
            net::recvmsg(
                &self.0,
                &mut [IoSliceMut::new(&mut bytes)],
                &mut control,
                RecvFlags::CMSG_CLOEXEC,
            )
        };
        let received = retry_on_intr(receive).map_err(failed)?;
        let mut descriptors = Vec::new();
        for part in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = part {
                descriptors.extend(rights);
            }
        }
        if received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(failed(Errno::MFILE));
        }
        Ok(split_words::<WORDS>(&bytes[..received.bytes]).map(|([kind, numbers @ ..], rest)| {
            Message { kind, numbers, bytes: rest.into(), descriptors }
        }))
    }
}

/// Whether the other end has said nothing within [`PATIENCE`].
pub(super) fn has_timed_out(error: &Error) -> bool {
    error.code() == Some(Errno::AGAIN.raw_os_error().into())
}
