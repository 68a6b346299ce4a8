//! Traffic control: token buckets, and the redirect that lets one shape incoming traffic.

use netlink_packet_core::DefaultNla;
use netlink_packet_route::RouteNetlinkMessage::{
    DelQueueDiscipline, GetQueueDiscipline, GetTrafficFilter, NewQueueDiscipline, NewTrafficFilter,
};
use netlink_packet_route::tc::{
    TcAction, TcActionAttribute, TcActionMirrorOption, TcActionOption, TcActionType, TcAttribute,
    TcFilterU32Option, TcHandle, TcMessage, TcMirror, TcMirrorActionType, TcOption, TcU32Key,
    TcU32Selector, TcU32SelectorFlags,
};

use super::{CREATE_NEW, Link, Rtnl, read_u32};
use crate::netlink::{attribute, attributes, text};
use crate::{Context, Result};

const HEADER_LEN: usize = 20;
const TBF_HANDLE: TcHandle = TcHandle { major: 1, minor: 0 };
const INGRESS_HANDLE: TcHandle = TcHandle { major: 0xffff, minor: 0 };

// From linux/pkt_sched.h, with the offsets of the fields of `struct tc_tbf_qopt`.
const TCA_TBF_PARMS: u16 = 1;
const TCA_TBF_RATE64: u16 = 4;
const TC_LINKLAYER_ETHERNET: u8 = 1;
const QOPT_LEN: usize = 36;
const QOPT_LINKLAYER: usize = 1;
const QOPT_RATE: usize = 8;
const QOPT_LIMIT: usize = 24;
const QOPT_BUFFER: usize = 28;

/// A `tbf` qdisc, in the kernel's units.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TokenBucket {
    /// Bytes a second.
    pub rate: u64,
    /// The burst, as the time that it takes at `rate`, in ticks of 64 ns.
    pub buffer: u32,
    /// The bytes that may wait.
    pub limit: u32,
}

impl TokenBucket {
    fn options(self) -> Vec<TcOption> {
        let short_rate = u32::try_from(self.rate).unwrap_or(u32::MAX);
        let mut parameters = vec![0; QOPT_LEN];
        parameters[QOPT_LINKLAYER] = TC_LINKLAYER_ETHERNET;
        for (offset, value) in
            [(QOPT_RATE, short_rate), (QOPT_LIMIT, self.limit), (QOPT_BUFFER, self.buffer)]
        {
            parameters[offset..offset + 4].copy_from_slice(&value.to_ne_bytes());
        }
        vec![
            TcOption::Other(DefaultNla::new(TCA_TBF_PARMS, parameters)),
            TcOption::Other(DefaultNla::new(TCA_TBF_RATE64, self.rate.to_ne_bytes().to_vec())),
        ]
    }

    fn parse(options: &[u8]) -> Option<Self> {
        let parameters = attribute(options, TCA_TBF_PARMS)?;
        let rate = match attribute(options, TCA_TBF_RATE64) {
            Some(long_rate) => u64::from_ne_bytes(long_rate.try_into().ok()?),
            None => read_u32(parameters, QOPT_RATE)?.into(),
        };
        let field = |offset| read_u32(parameters, offset);
        Some(Self { rate, buffer: field(QOPT_BUFFER)?, limit: field(QOPT_LIMIT)? })
    }
}

impl Rtnl {
    /// Shapes what the link sends.
    pub fn add_token_bucket(&self, link: &Link, bucket: TokenBucket) -> Result<()> {
        let mut message = object(link, TcHandle::ROOT, TBF_HANDLE, "tbf");
        message.attributes.push(TcAttribute::Options(bucket.options()));
        let added = self.0.change(&NewQueueDiscipline(message), CREATE_NEW);
        added.cannot(format_args!("add a tbf qdisc to {}", link.name))
    }

    pub fn delete_token_bucket(&self, link: &Link) -> Result<()> {
        let message = object(link, TcHandle::ROOT, TBF_HANDLE, "tbf");
        let deleted = self.0.change(&DelQueueDiscipline(message), 0);
        deleted.cannot(format_args!("remove the tbf qdisc of {}", link.name))
    }

    pub fn token_bucket(&self, link: &Link) -> Result<Option<TokenBucket>> {
        let buckets = self.0.dump_best_effort(&GetQueueDiscipline(TcMessage::default()), |reply| {
            read_u32(reply, 4).filter(|index| *index == link.index)?;
            let rest = reply.get(HEADER_LEN..)?;
            attribute(rest, libc::TCA_KIND).filter(|kind| text(kind) == "tbf")?;
            TokenBucket::parse(attribute(rest, libc::TCA_OPTIONS)?)
        });
        Ok(buckets.cannot("list qdiscs")?.first().copied())
    }

    pub fn add_ingress_qdisc(&self, link: &Link) -> Result<()> {
        let message = object(link, TcHandle::INGRESS, INGRESS_HANDLE, "ingress");
        let added = self.0.change(&NewQueueDiscipline(message), CREATE_NEW);
        added.cannot(format_args!("add an ingress qdisc to {}", link.name))
    }

    /// Removes the ingress qdisc with its filters.
    pub fn delete_ingress_qdisc(&self, link: &Link) -> Result<()> {
        let message = object(link, TcHandle::INGRESS, INGRESS_HANDLE, "ingress");
        let deleted = self.0.change(&DelQueueDiscipline(message), 0);
        deleted.cannot(format_args!("remove the ingress qdisc of {}", link.name))
    }

    /// Makes all that `link` receives go out through `target`. It needs an ingress qdisc.
    pub fn redirect_ingress(&self, link: &Link, target: &Link) -> Result<()> {
        let mut redirect = TcMirror::default();
        redirect.generic.action = TcActionType::Stolen;
        redirect.eaction = TcMirrorActionType::EgressRedir;
        redirect.ifindex = target.index;
        let parameters = TcActionOption::Mirror(TcActionMirrorOption::Parms(redirect));
        let mut action = TcAction::default();
        action.attributes = vec![
            TcActionAttribute::Kind("mirred".into()),
            TcActionAttribute::Options(vec![parameters]),
        ];

        let mut everything = TcU32Selector::default();
        everything.flags = TcU32SelectorFlags::Terminal;
        everything.keys = vec![TcU32Key::default()];
        everything.nkeys = 1;

        let mut message = object(link, INGRESS_HANDLE, TcHandle::UNSPEC, "u32");
        let (priority, protocol) = (1, (libc::ETH_P_ALL as u16).to_be());
        message.header.info = priority << 16 | u32::from(protocol);
        let options = [
            TcFilterU32Option::Selector(everything),
            TcFilterU32Option::ClassId(TcHandle { major: 1, minor: 1 }),
            TcFilterU32Option::Action(vec![action]),
        ];
        message.attributes.push(TcAttribute::Options(options.map(TcOption::U32).into()));
        let added = self.0.change(&NewTrafficFilter(message), CREATE_NEW);
        added.cannot(format_args!("redirect {} to {}", link.name, target.name))
    }

    /// The indexes of the links that [`Self::redirect_ingress`], or a filter like it, gives what
    /// `link` receives.
    pub fn ingress_targets(&self, link: &Link) -> Result<Vec<u32>> {
        const TCA_U32_ACT: u16 = 7;
        const TCA_ACT_KIND: u16 = 1;
        const TCA_ACT_OPTIONS: u16 = 2;
        const TCA_MIRRED_PARMS: u16 = 2;
        /// Of `ifindex` in `struct tc_mirred`.
        const TARGET_OFFSET: usize = 24;
        let target = |(_, action): (u16, &[u8])| {
            attribute(action, TCA_ACT_KIND).filter(|kind| text(kind) == "mirred")?;
            let options = attribute(action, TCA_ACT_OPTIONS)?;
            read_u32(attribute(options, TCA_MIRRED_PARMS)?, TARGET_OFFSET)
        };
        let mut request = TcMessage::with_index(link.index.cast_signed());
        request.header.parent = INGRESS_HANDLE;
        let filters = self.0.dump(&GetTrafficFilter(request), |reply| {
            let options = attribute(reply.get(HEADER_LEN..)?, libc::TCA_OPTIONS)?;
            Some(Vec::from_iter(attributes(attribute(options, TCA_U32_ACT)?).filter_map(target)))
        });
        Ok(filters.cannot(format_args!("list the filters of {}", link.name))?.concat())
    }
}

fn object(link: &Link, parent: TcHandle, handle: TcHandle, kind: &str) -> TcMessage {
    let mut message = TcMessage::with_index(link.index.cast_signed());
    message.header.parent = parent;
    message.header.handle = handle;
    message.attributes.push(TcAttribute::Kind(kind.into()));
    message
}
