//! Exporting blocks, and answering the processes that open them.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use std::{fmt, thread};

use hashbrown::HashMap;

use super::handle::Handle;
use super::wire::{BATCH, Message, Socket, kind, random_number};
use crate::abilities::Exported;
use crate::error::{Error, ErrorKind};
use crate::manager::Registry;
use crate::sync::lock_std as lock;
use crate::sync::process::without_signals;

/// Exports blocks of any manager. One is enough for a process.
///
/// The [module](crate::sharing) shows how to pass a block to another process.
///
/// It has a thread that waits for importers, which ends once it and its exports are dropped, and one
/// for each importer that has blocks open. Only processes of the same user are answered.
pub struct Exporter(Arc<Server>);

struct Server {
    number: u64,
    socket: Arc<Socket>,
    offers: Mutex<HashMap<u64, Weak<Offer>>>,
}

struct Offer {
    exported: Exported,
    /// The addresses of the pieces that the block touches.
    pieces: Range<usize>,
}

impl Offer {
    /// Up to `count` pieces from `address` on; fewer, if descriptors run out.
    fn pieces(&self, mut address: usize, count: usize) -> Message {
        let mut message = Message::new(kind::ANSWER, [0; 4]);
        for done in 0..count.min(BATCH) {
            match self.exported.piece(address) {
                Ok(piece) => {
                    address = piece.addresses.end;
                    message.add_piece(piece);
                }
                Err(error) if done == 0 => {
                    return Message {
                        kind: kind::FAILED,
                        bytes: error.to_string().into(),
                        ..message
                    };
                }
                Err(_) => break,
            }
            if address >= self.pieces.end {
                break;
            }
        }
        message
    }
}

impl Exporter {
    /// Opens a socket, and starts the thread that answers there.
    pub fn new() -> Result<Self, Error> {
        let number = random_number()?;
        let socket = Arc::new(Socket::listen(number)?);
        let server = Arc::new(Server { number, socket: socket.clone(), offers: Mutex::default() });
        let weak = Arc::downgrade(&server);
        spawn(move || {
            while let Some(accepted) = socket.accept() {
                match accepted.map(|peer| (peer, weak.clone())) {
                    Ok((peer, server)) if peer.is_same_user() => {
                        _ = spawn(move || serve(&peer, &server))
                    }
                    Ok(_) => {}
                    // The process is out of descriptors, for now.
                    Err(_) => thread::sleep(Duration::from_millis(10)),
                }
            }
        })?;
        Ok(Self(server))
    }

    /// Exports the block that starts at `ptr`. It can be freed as usual afterwards: its memory is
    /// then pending, until the export is dropped and no importer has it open.
    ///
    /// # Errors
    ///
    /// No live block of `registry` starts there, its sub-pool is asleep, or its provider cannot share.
    ///
    /// # Safety
    ///
    /// Nobody frees the block during the call. Importers can write to it and to its neighbours, so
    /// none of those has a Rust value in it that they would invalidate.
    pub unsafe fn export(&self, registry: &Registry, ptr: NonNull<u8>) -> Result<Export, Error> {
        let offer = || {
            // SAFETY: the caller's promise.
            let exported = unsafe { Exported::new(&registry.map, ptr) }?;
            let pieces =
                exported.piece(0)?.addresses.start..exported.piece(usize::MAX)?.addresses.end;
            Ok(Arc::new(Offer { exported, pieces }))
        };
        let offer = offer().map_err(|error: Error| error.context("cannot export"))?;
        let handle = Handle { exporter: self.0.number, export: random_number()? };
        lock(&self.0.offers).insert(handle.export, Arc::downgrade(&offer));
        Ok(Export {
            server: self.0.clone(),
            number: handle.export,
            bytes: handle.to_bytes(),
            _offer: offer,
        })
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<(), Error> {
    let failed =
        |error| Error::new(ErrorKind::Io, format!("cannot start a thread for sharing: {error}"));
    let builder = thread::Builder::new().name("subpool-sharing".into());
    without_signals(|| builder.spawn(work)).map(drop).map_err(failed)
}

/// Answers one importer. What it has open is closed with its socket, however its process ends.
fn serve(peer: &Socket, server: &Weak<Server>) {
    let mut open: HashMap<u64, Vec<Arc<Offer>>> = HashMap::new();
    while let Ok(Some(Message { kind, numbers: [export, address, count, _], .. })) = peer.receive()
    {
        let answer = match kind {
            kind::OPEN => server
                .upgrade()
                .and_then(|server| lock(&server.offers).get(&export)?.upgrade())
                .map(|offer| {
                    let ends = [
                        offer.exported.block.start,
                        offer.exported.block.end,
                        offer.pieces.start,
                        offer.pieces.end,
                    ];
                    open.entry(export).or_default().push(offer);
                    Message::new(kind::ANSWER, ends.map(|end| end as u64))
                }),
            kind::PIECES => {
                open.get(&export).map(|offers| offers[0].pieces(address as usize, count as usize))
            }
            kind::CLOSE => open.remove(&export).map(|mut offers| {
                offers.pop();
                open.extend((!offers.is_empty()).then_some((export, offers)));
                Message::new(kind::ANSWER, [0; 4])
            }),
            _ => return,
        };
        if peer.send(&answer.unwrap_or_else(|| Message::new(kind::STALE, [0; 4]))).is_err() {
            return;
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.socket.shut();
    }
}

/// A block that other processes can open, for as long as this lives. Those that have opened it by
/// then keep it.
#[must_use = "dropping an export makes its handle stale"]
pub struct Export {
    server: Arc<Server>,
    number: u64,
    bytes: Vec<u8>,
    _offer: Arc<Offer>,
}

impl Export {
    /// The handle, for [`Importer::open`](super::Importer::open). It has no pointer or descriptor.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        lock(&self.server.offers).remove(&self.number);
    }
}

impl fmt::Debug for Exporter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exporter").finish_non_exhaustive()
    }
}

impl fmt::Debug for Export {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Export").finish_non_exhaustive()
    }
}
