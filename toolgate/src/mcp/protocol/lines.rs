//! Messages on a stream, one to a line.

use tokio::io::{AsyncBufReadExt as _, AsyncRead, AsyncWrite, AsyncWriteExt as _, BufReader};
use tokio::sync::{mpsc, oneshot};

/// The longest line, with its line break.
pub(crate) const MAX_LINE: usize = 16 << 20;
/// How much is kept of each end of a longer one. A message's id is at one or the other.
const KEPT_OF_EACH_END: usize = 4096;

pub(crate) enum Line {
    Whole(Vec<u8>),
    /// Its two ends.
    TooLong(Vec<u8>),
}

pub(crate) struct Lines<R> {
    reader: BufReader<R>,
    line: Vec<u8>,
    is_too_long: bool,
}

impl<R: AsyncRead + Unpin> Lines<R> {
    pub(crate) fn new(reader: R) -> Self {
        Self {
            reader: BufReader::with_capacity(64 << 10, reader),
            line: Vec::new(),
            is_too_long: false,
        }
    }

    /// The next line that is not blank, or `None` at the end of the stream. Dropping this future loses nothing.
    pub(crate) async fn next(&mut self) -> Option<Line> {
        loop {
            let buffered = self.reader.fill_buf().await.unwrap_or_default();
            let has_ended = buffered.is_empty();
            let line_break = memchr::memchr(b'\n', buffered);
            let taken = line_break.map_or(buffered.len(), |at| at + 1);
            self.line.extend_from_slice(&buffered[..taken]);
            self.reader.consume(taken);
            if self.is_too_long || self.line.len() > MAX_LINE {
                self.is_too_long = true;
                self.line
                    .drain(KEPT_OF_EACH_END..self.line.len() - KEPT_OF_EACH_END);
            }
            if line_break.is_none() && !has_ended {
                continue;
            }
            let line = std::mem::take(&mut self.line);
            if std::mem::take(&mut self.is_too_long) {
                return Some(Line::TooLong(line));
            }
            if !line.trim_ascii().is_empty() {
                return Some(Line::Whole(line));
            }
            if has_ended {
                return None;
            }
        }
    }
}

/// A message that is to be written.
pub(crate) struct Unwritten {
    pub(crate) text: String,
    /// It is told once the message has been written to its end, and is dropped otherwise.
    pub(crate) receipt: Option<oneshot::Sender<()>>,
}

impl From<String> for Unwritten {
    fn from(text: String) -> Self {
        Self {
            text,
            receipt: None,
        }
    }
}

/// Writes each message as a line, until there are no more or the stream breaks.
pub(crate) async fn write_lines(
    mut writer: impl AsyncWrite + Unpin,
    mut messages: mpsc::Receiver<impl Into<Unwritten>>,
) {
    while let Some(message) = messages.recv().await {
        let Unwritten { text, receipt } = message.into();
        let line = text + "\n";
        if writer.write_all(line.as_bytes()).await.is_err() || writer.flush().await.is_err() {
            return;
        }
        if let Some(receipt) = receipt {
            let _ = receipt.send(());
        }
    }
}
