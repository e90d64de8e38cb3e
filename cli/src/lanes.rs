//! The flags that choose what runs kernels, and how the service reaches their memory.

use forebay_gpu_client::{DataPath, Lanes, Link, Options, RingMemory};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum LinkChoice {
    SharedMemory,
    Rdma,
}

impl From<LinkChoice> for Link {
    fn from(choice: LinkChoice) -> Self {
        if choice == LinkChoice::Rdma { Self::Rdma } else { Self::SharedMemory }
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum PathChoice {
    Direct,
    Staged,
}

#[derive(clap::Args)]
pub struct LaneOptions {
    /// Use this GPU, or fail [default: the first, or CPU lanes where there is none]
    #[arg(long, value_name = "ORDINAL")]
    pub gpu: Option<u32>,
    /// Use CPU lanes
    #[arg(long, conflicts_with = "gpu")]
    pub cpu: bool,
    /// Use this link, or fail [default: RDMA where both sides have it]
    #[arg(long)]
    link: Option<LinkChoice>,
    /// Use this data path, or fail [default: direct where it can be]
    #[arg(long)]
    path: Option<PathChoice>,
    /// Use this RDMA device [default: the nearest to the GPU]
    #[arg(long, value_name = "DEVICE")]
    nic: Option<String>,
    /// Keep the rings of a direct path in host memory
    #[arg(long)]
    host_rings: bool,
}

impl LaneOptions {
    /// Whether any flag concerns the link to a service.
    pub fn insists(&self) -> bool {
        self.link.is_some() || self.path.is_some() || self.nic.is_some() || self.host_rings
    }

    pub fn needs_rdma(&self) -> bool {
        self.link == Some(LinkChoice::Rdma) || self.path == Some(PathChoice::Direct) || self.nic.is_some()
    }

    pub fn options(&self) -> Options {
        let lanes = self.gpu.map_or(if self.cpu { Lanes::Cpu } else { Lanes::Auto }, Lanes::Gpu);
        let mut options = Options::default().lanes(lanes).rings(if self.host_rings {
            RingMemory::Host
        } else {
            RingMemory::Gpu
        });
        if let Some(link) = self.link {
            options = options.link(link.into());
        }
        if let Some(path) = self.path {
            options =
                options.path(if path == PathChoice::Direct { DataPath::Direct } else { DataPath::Staged });
        }
        if let Some(nic) = &self.nic {
            options = options.nic(nic);
        }
        options
    }
}
