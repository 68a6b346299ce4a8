//! The chains of nftables, which include those of iptables-nft.
//!
//! A rule is a list of expressions, which load facts into registers, compare them, and give a verdict.

use std::collections::HashMap;

use super::connection::Bits;
use super::{Action, Connection, Rule, Truth, Walk, iptables_target};
use crate::netlink::{attribute, attributes, text};
use crate::nftables::{Expression, Family, Ruleset, TableFamily};

const NFTA_TABLE_NAME: u16 = 1;
const NFTA_TABLE_FLAGS: u16 = 2;
const NFT_TABLE_F_DORMANT: i32 = 1;
const NFTA_CHAIN_TABLE: u16 = 1;
const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_CHAIN_HOOK: u16 = 4;
const NFTA_CHAIN_POLICY: u16 = 5;
const NFTA_HOOK_HOOKNUM: u16 = 1;
const NFTA_DATA_VALUE: u16 = 1;
const NFTA_DATA_VERDICT: u16 = 2;
const NFTA_SET_ELEM_LIST_ELEMENTS: u16 = 3;
const NFTA_SET_ELEM_KEY: u16 = 1;
const NFTA_SET_ELEM_DATA: u16 = 2;
const NFTA_SET_ELEM_FLAGS: u16 = 3;
const NFTA_SET_ELEM_KEY_END: u16 = 10;

pub fn rejecting_chain(ruleset: &Ruleset, connection: &Connection) -> Option<String> {
    let own = match connection.family() {
        Family::V4 => (TableFamily::Ip, "ip"),
        Family::V6 => (TableFamily::Ip6, "ip6"),
    };
    [(TableFamily::Inet, "inet"), own].into_iter().find_map(|(family, word)| {
        let chains = ruleset.dump(libc::NFT_MSG_GETCHAIN, family, &[]).ok()?;
        chains.iter().find_map(|chain| {
            let hook = number(attribute(chain, NFTA_CHAIN_HOOK)?, NFTA_HOOK_HOOKNUM);
            hook.filter(|hook| *hook == connection.hook().0)?;
            let name = string(chain, NFTA_CHAIN_NAME)?;
            let table = Table { ruleset, family, name: string(chain, NFTA_CHAIN_TABLE)? };
            let drops = number(chain, NFTA_CHAIN_POLICY) == Some(libc::NF_DROP);
            let rejects =
                Walk::rejects(name.clone(), drops, |chain| table.rules(chain, connection));
            (rejects && table.is_active()?)
                .then(|| format!("chain {name} of table {word} {}", table.name))
        })
    })
}

struct Table<'a> {
    ruleset: &'a Ruleset,
    family: TableFamily,
    name: String,
}

impl Table<'_> {
    fn is_active(&self) -> Option<bool> {
        let tables = self.ruleset.dump(libc::NFT_MSG_GETTABLE, self.family, &[]).ok()?;
        let own =
            tables.iter().find(|it| string(it, NFTA_TABLE_NAME).as_ref() == Some(&self.name))?;
        Some(number(own, NFTA_TABLE_FLAGS)? & NFT_TABLE_F_DORMANT == 0)
    }

    fn rules(&self, chain: &str, connection: &Connection) -> Option<Vec<Rule<String>>> {
        let mut rules = Vec::new();
        for rule in self.ruleset.rules(self.family, &self.name, chain).ok()? {
            let mut run = Run {
                table: self,
                connection,
                registers: HashMap::new(),
                applies: Truth::Yes,
                rules: &mut rules,
            };
            for Expression { name, data } in Expression::all_in(&rule) {
                if run.applies != Truth::No && run.expression(&name, data).is_none() {
                    run.act(Action::Pass);
                }
            }
        }
        Some(rules)
    }

    /// The attributes of each element of a set.
    fn elements(&self, set: &str) -> Option<Vec<Vec<u8>>> {
        let names = [(1, self.name.as_str()), (2, set)];
        let parts = self.ruleset.dump(libc::NFT_MSG_GETSETELEM, self.family, &names).ok()?;
        let lists = parts.iter().filter_map(|part| attribute(part, NFTA_SET_ELEM_LIST_ELEMENTS));
        Some(lists.flat_map(attributes).map(|(_, element)| element.to_vec()).collect())
    }
}

/// One rule, while its expressions are run on a connection.
struct Run<'a> {
    table: &'a Table<'a>,
    connection: &'a Connection<'a>,
    registers: HashMap<i32, Bits>,
    /// Whether the connection has passed the conditions so far.
    applies: Truth,
    rules: &'a mut Vec<Rule<String>>,
}

impl Run<'_> {
    /// Gives `None` for an expression whose effect is not known. Among those are the forms of
    /// `meta`, `ct` and `payload` that change the packet, which have no register to load.
    ///
    /// Each kind of expression numbers its attributes from 1, in the order of `nf_tables.h`.
    fn expression(&mut self, name: &str, data: &[u8]) -> Option<()> {
        match name {
            "counter" | "log" => {}
            "limit" | "quota" | "connlimit" | "range" | "dynset" | "objref" => {
                self.require(Truth::Maybe)
            }
            "fib" | "rt" | "exthdr" | "byteorder" => {
                self.registers.clear();
                self.require(Truth::Maybe);
            }
            "meta" => self.load(number(data, 1)?, self.meta(number(data, 2)?)),
            "ct" => self.load(number(data, 1)?, self.conntrack(number(data, 2)?)),
            "payload" => {
                let [register, base, offset, length] = [1, 2, 3, 4].map(|kind| number(data, kind));
                let (offset, length) = (offset? as usize, length? as usize);
                let bits = match base? {
                    libc::NFT_PAYLOAD_NETWORK_HEADER => self.connection.ip_header(offset, length),
                    libc::NFT_PAYLOAD_TRANSPORT_HEADER => {
                        self.connection.tcp_header(offset, length)
                    }
                    _ => Bits::default(),
                };
                self.load(register?, bits);
            }
            "bitwise" => {
                let (source, mask, xor) = (number(data, 1)?, value(data, 4)?, value(data, 5)?);
                self.load(number(data, 2)?, self.register(source).and(mask).xor(xor));
            }
            "cmp" => {
                let equal = self.register(number(data, 1)?).equals(value(data, 3)?);
                self.require(match number(data, 2)? {
                    libc::NFT_CMP_EQ => equal,
                    libc::NFT_CMP_NEQ => equal.inverted_if(true),
                    _ => Truth::Maybe,
                });
            }
            "lookup" => self.lookup(data)?,
            "immediate" => self.act(verdict(attribute(data, 2)?)?),
            "reject" => self.act(Action::Reject),
            "match" => {
                self.require(self.connection.iptables_match(&string(data, 1)?, attribute(data, 3)?))
            }
            "target" => iptables_target(&string(data, 1)?).into_iter().for_each(|it| self.act(it)),
            _ => return None,
        }
        Some(())
    }

    /// A test against a set, as in `ct state { established, related }`, or a map of verdicts.
    fn lookup(&mut self, data: &[u8]) -> Option<()> {
        let (set, key) = (string(data, 1)?, self.register(number(data, 2)?));
        let (destination, inverted) = (number(data, 3), number(data, 5) == Some(1));
        // A list of blocked addresses can be huge, and reading it would decide nothing.
        if destination.is_none() && !key.is_known() {
            self.require(Truth::Maybe);
            return Some(());
        }
        let elements = self.table.elements(&set)?;
        let has_ranges = elements.iter().any(|element| {
            [NFTA_SET_ELEM_FLAGS, NFTA_SET_ELEM_KEY_END]
                .iter()
                .any(|it| attribute(element, *it).is_some())
        });
        let holds = |element: &Vec<u8>| match value(element, NFTA_SET_ELEM_KEY) {
            Some(member) if key.is_known() && !has_ranges => key.equals(member),
            _ => Truth::Maybe,
        };
        if destination.is_none() {
            let found = elements.iter().map(holds).max().unwrap_or(Truth::No);
            self.require(found.inverted_if(inverted));
            return Some(());
        }
        for element in &elements {
            let Some(target) = attribute(element, NFTA_SET_ELEM_DATA) else { continue };
            self.rules
                .push(Rule { applies: self.applies.min(holds(element)), action: verdict(target)? });
        }
        Some(())
    }

    fn meta(&self, key: i32) -> Bits {
        let (from, to) = (self.connection.from, self.connection.outgoing_link());
        match key {
            libc::NFT_META_IIF => Bits::index_of(Some(from)),
            libc::NFT_META_OIF => Bits::index_of(to),
            libc::NFT_META_IIFNAME => Bits::name_of(Some(from)),
            libc::NFT_META_OIFNAME => Bits::name_of(to),
            libc::NFT_META_MARK => self.connection.mark(),
            libc::NFT_META_NFPROTO => Bits::exactly(&[self.connection.family().number()]),
            libc::NFT_META_L4PROTO => Bits::exactly(&[libc::IPPROTO_TCP as u8, 0, 0, 0]),
            _ => Bits::default(),
        }
    }

    fn conntrack(&self, key: i32) -> Bits {
        match key {
            libc::NFT_CT_STATE => self.connection.conntrack_state(),
            libc::NFT_CT_STATUS => self.connection.conntrack_status(),
            _ => Bits::default(),
        }
    }

    fn register(&self, number: i32) -> Bits {
        self.registers.get(&number).cloned().unwrap_or_default()
    }

    fn load(&mut self, register: i32, bits: Bits) {
        self.registers.insert(register, bits);
    }

    fn require(&mut self, condition: Truth) {
        self.applies = self.applies.min(condition);
    }

    fn act(&mut self, action: Action<String>) {
        self.rules.push(Rule { applies: self.applies, action });
    }
}

fn verdict(data: &[u8]) -> Option<Action<String>> {
    let verdict = attribute(data, NFTA_DATA_VERDICT)?;
    Some(match number(verdict, 1)? {
        libc::NF_DROP => Action::Reject,
        libc::NFT_RETURN => Action::Return,
        libc::NFT_JUMP => Action::Jump(string(verdict, 2)?),
        libc::NFT_GOTO => Action::Goto(string(verdict, 2)?),
        _ => Action::Pass,
    })
}

fn number(attributes: &[u8], kind: u16) -> Option<i32> {
    Some(i32::from_be_bytes(*attribute(attributes, kind)?.first_chunk()?))
}

fn string(attributes: &[u8], kind: u16) -> Option<String> {
    attribute(attributes, kind).map(text)
}

fn value(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    attribute(attribute(attributes, kind)?, NFTA_DATA_VALUE)
}
