//! What another program says of one result of its own, in MCP's `_meta.ifc`. It can narrow the tool's labels, and no more.

use std::sync::{Arc, OnceLock};

use super::{CallContext, Caller, Permit};
use crate::gate::ToolHost;
use crate::record::{CallResult, Event, Trust};

#[derive(Debug, Clone, Copy)]
pub(super) struct ResultLabel {
    is_untrusted: bool,
    is_private: bool,
}

/// Where a call's tool leaves the label.
pub(super) type LabelSlot = Arc<OnceLock<ResultLabel>>;

impl CallContext {
    /// Takes in a result's `_meta.ifc`. A value that is not known counts as the stricter one.
    #[cfg(feature = "mcp")]
    pub(crate) fn label_result(&self, ifc: Option<&serde_json::Value>) {
        let (Some(slot), Some(ifc)) = (&self.label, ifc.filter(|ifc| !ifc.is_null())) else {
            return;
        };
        let narrows =
            |key: &str, widest: &str| !ifc.is_object() || !ifc[key].is_null() && ifc[key] != widest;
        slot.get_or_init(|| ResultLabel {
            is_untrusted: narrows("integrity", "trusted"),
            is_private: narrows("confidentiality", "public"),
        });
    }
}

impl Permit {
    /// Only a tool that another program serves has a label to give.
    pub(super) fn expect_label(&mut self) -> Option<LabelSlot> {
        if self.tool().0.host == ToolHost::ThisProcess {
            return None;
        }
        Some(self.context_mut().label.insert(Arc::default()).clone())
    }
}

impl Caller {
    /// Narrows the event that ends a call by its result's label. That event must be recorded next.
    pub(super) fn narrow(&self, mut ending: Event, slot: Option<LabelSlot>) -> Event {
        let label = slot.as_deref().and_then(OnceLock::get);
        let (Some(label), Event::Returned { call, result }) = (label, &mut ending) else {
            return ending;
        };
        if label.is_private {
            self.record(Event::MarkedPrivate { call: *call });
        }
        if let (true, CallResult::Output { trust, .. }) = (label.is_untrusted, result) {
            *trust = Trust::default();
        }
        ending
    }
}
