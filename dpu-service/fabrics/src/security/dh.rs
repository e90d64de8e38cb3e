//! Diffie-Hellman in the groups of RFC 7919. It runs on a reactor, a small piece at a time.

use std::sync::OnceLock;

use crypto_bigint::modular::{BoxedMontyForm, BoxedMontyParams};
use crypto_bigint::{BoxedUint, Choice, CtAssign, Limb, NonZero};
use forebay_reactor::Reactor;
use zeroize::Zeroizing;

use super::{Bytes, random};

/// How much of an exponent is worked through before other tasks get a turn, in the smallest group.
const PIECE_BITS: u32 = 16;

pub(crate) struct Group {
    /// As NVMe numbers it. Zero stands for no group.
    pub id: u8,
    pub bits: u32,
    /// The least that makes the modulus a safe prime, in the RFC's formula.
    offset: u32,
    /// At least what the RFC asks of a short exponent.
    exponent_bits: u32,
    modulus: OnceLock<BoxedMontyParams>,
}

pub(crate) static GROUPS: [Group; 5] = [
    Group::new(1, 2048, 560_316, 256),
    Group::new(2, 3072, 2_625_351, 288),
    Group::new(3, 4096, 5_736_041, 336),
    Group::new(4, 6144, 15_705_020, 384),
    Group::new(5, 8192, 10_965_728, 400),
];

impl Group {
    const fn new(id: u8, bits: u32, offset: u32, exponent_bits: u32) -> Self {
        Self { id, bits, offset, exponent_bits, modulus: OnceLock::new() }
    }

    pub fn from_id(id: u8) -> Option<&'static Self> {
        GROUPS.iter().find(|group| group.id == id)
    }

    pub fn len_bytes(&self) -> usize {
        self.bits as usize / 8
    }

    /// The cost of an exponent's bit grows with the square of the modulus's length.
    fn piece_bits(&self) -> usize {
        (PIECE_BITS * GROUPS[0].bits.pow(2) / self.bits.pow(2)).max(1) as usize
    }

    /// 2^b - 2^(b-64) + (⌊2^(b-130) e⌋ + offset) 2^64 - 1, for b bits.
    fn modulus(&self) -> &BoxedMontyParams {
        self.modulus.get_or_init(|| {
            let one = BoxedUint::one_with_precision(self.bits);
            // The sum of 1/n!, with 64 more bits than are kept, which take up the rounding.
            let mut term = one.shl(self.bits - 130 + 64);
            let mut e = BoxedUint::zero_with_precision(self.bits);
            for n in (1u32..).map(|n| NonZero::new(Limb::from(n)).expect("it counts from one")) {
                e.wrapping_add_assign(&term);
                term = term.div_rem_limb(n).0;
                if term.is_zero().into() {
                    break;
                }
            }
            let middle = e.shr(64).wrapping_add(BoxedUint::from(self.offset)).shl(64);
            let prime = middle.wrapping_sub(one.shl(self.bits - 64)).wrapping_sub(&one);
            BoxedMontyParams::new_vartime(prime.to_odd().expect("it ends in ones"))
        })
    }
}

/// One end's part in one exchange.
pub(crate) struct Private {
    group: &'static Group,
    exponent: Bytes,
}

impl Private {
    pub fn new(group: &'static Group) -> Self {
        Self { group, exponent: random(group.exponent_bits as usize / 8) }
    }

    /// What the other end is sent.
    pub async fn public(&self, reactor: &Reactor) -> Bytes {
        self.raise(reactor, BoxedUint::one_with_precision(self.group.bits).shl(1)).await
    }

    /// The value that both ends arrive at, unless the other's is not one from 2 to the modulus less 2.
    pub async fn agree(&self, reactor: &Reactor, theirs: &[u8]) -> Option<Bytes> {
        let one = BoxedUint::one_with_precision(self.group.bits);
        let theirs = BoxedUint::from_be_slice(theirs, self.group.bits).ok()?;
        if theirs <= one || theirs >= self.group.modulus().modulus().wrapping_sub(&one) {
            return None;
        }
        Some(self.raise(reactor, theirs).await)
    }

    /// Big-endian, and as long as the modulus. Its time does not depend on the exponent.
    async fn raise(&self, reactor: &Reactor, base: BoxedUint) -> Bytes {
        let modulus = self.group.modulus();
        let base = BoxedMontyForm::new(base, modulus);
        let mut power = Zeroizing::new(BoxedMontyForm::one(modulus));
        for index in 0..self.exponent.len() * 8 {
            power = Zeroizing::new(power.square());
            let product = Zeroizing::new(power.mul(&base));
            let is_set = Choice::from_u8_lsb(self.exponent[index / 8] >> (7 - index % 8));
            BoxedMontyForm::ct_assign(&mut power, &product, is_set);
            if (index + 1).is_multiple_of(self.group.piece_bits()) {
                reactor.yield_now().await;
            }
        }
        Zeroizing::new(power.retrieve()).to_be_bytes().into_vec().into()
    }
}

#[cfg(test)]
mod tests {
    use forebay_reactor::Simulation;

    use super::super::hash::Hash;
    use super::*;

    /// How the SHA-256 of each modulus starts, from `openssl genpkey -genparam -pkeyopt group:ffdheN`.
    #[test]
    fn the_moduli_are_those_of_the_rfc() {
        let start = |group: &Group| {
            let digest = Hash::Sha256.digest(&group.modulus().modulus().to_be_bytes());
            u64::from_be_bytes(digest[..8].try_into().unwrap())
        };
        assert_eq!(
            GROUPS.each_ref().map(start),
            [
                0x9cd3b7f336872f46,
                0x0eaf67db3a839156,
                0x4648414224ac881b,
                0x227ac9066b3ddd9e,
                0x770b14efaf6f0499
            ]
        );
    }

    #[test]
    fn a_power_in_pieces_is_the_librarys_power() {
        let simulation = Simulation::new(0);
        let reactor = simulation.add_service(1).remove(0);
        simulation.block_on(&reactor.clone(), async move {
            for group in &GROUPS {
                let private = Private::new(group);
                let base = BoxedUint::one_with_precision(group.bits).shl(1);
                let exponent = BoxedUint::from_be_slice_vartime(&private.exponent);
                let expected = BoxedMontyForm::new(base, group.modulus()).pow(&exponent).retrieve();
                assert!(private.public(&reactor).await[..] == expected.to_be_bytes()[..]);
            }
        });
    }

    #[test]
    fn a_value_that_would_give_the_key_away_is_refused() {
        let simulation = Simulation::new(0);
        let reactor = simulation.add_service(1).remove(0);
        simulation.block_on(&reactor.clone(), async move {
            let private = Private::new(&GROUPS[0]);
            let prime = GROUPS[0].modulus().modulus().to_be_bytes();
            let less = |count: u8| [&prime[..255], &[0xff - count]].concat();
            for value in [vec![0; 256], vec![1], less(1), less(0), vec![0xff; 256], vec![2; 257]] {
                assert!(private.agree(&reactor, &value).await.is_none());
            }
            assert!(private.agree(&reactor, &less(2)).await.is_some());
        });
    }
}
