//! A tensor whose description is large, and is therefore built only when it is first needed.

use std::sync::OnceLock;

use trainio_core::Result;

use super::{Elements, Region, Tensor};
use crate::Dtype;
use crate::blob::Blob;

pub(super) struct Deferred {
    build: Box<dyn Fn() -> Result<Tensor> + Send + Sync>,
    built: OnceLock<Result<Tensor>>,
}

impl Tensor {
    /// The stored tensor that `build` will give, which must have this type and shape.
    pub(crate) fn deferred(
        dtype: Dtype,
        shape: &[u64],
        build: impl Fn() -> Result<Self> + Send + Sync + 'static,
    ) -> Result<Self> {
        Self::new(dtype, shape, Deferred { build: Box::new(build), built: OnceLock::new() })
    }
}

impl Deferred {
    pub(super) fn tensor(&self) -> Result<&Tensor> {
        self.built.get_or_init(&self.build).as_ref().map_err(Clone::clone)
    }
}

impl Elements for Deferred {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        self.tensor()?.elements.read(region, out)
    }

    fn blobs(&self, found: &mut Vec<Blob>) -> Result<()> {
        self.tensor()?.elements.blobs(found)
    }

    fn blobs_within(&self, region: &Region, found: &mut Vec<Blob>) -> Result<()> {
        self.tensor()?.elements.blobs_within(region, found)
    }
}
