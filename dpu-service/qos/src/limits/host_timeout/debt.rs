//! The tokens that overdrafts have given away, and their repayment. It lies beside a token bucket, under its lock.

use std::time::Duration;

use forebay_reactor::Instant;

use crate::token_bucket::{Nanotokens, TokenBucket, nanotokens};

/// While there is debt, each command pays one part in this many on top. So a fifth of the rate goes to the debt.
pub(super) const SURCHARGE: u32 = 4;
/// Debt beyond what the bucket earns in this time is forgiven.
const MAX_DEBT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Debt(Nanotokens);

impl Debt {
    /// Borrows `tokens`, and the bucket's deficit too, so that nobody has to wait for that.
    pub fn borrow(&mut self, tokens: u64, bucket: &mut TokenBucket, now: Instant) {
        let deficit = bucket.deficit(now);
        bucket.put_back(deficit);
        self.0 += deficit + nanotokens(tokens);
        self.forgive_excess(bucket);
    }

    pub fn forgive_excess(&mut self, bucket: &TokenBucket) {
        self.0 = self.0.min(bucket.earned_in(MAX_DEBT));
    }

    /// What to take from the bucket for `tokens`. The surcharge counts as repaid.
    pub fn add_surcharge(&mut self, tokens: u64) -> Nanotokens {
        let repaid = self.0.min(nanotokens(tokens) / u128::from(SURCHARGE));
        self.0 -= repaid;
        nanotokens(tokens) + repaid
    }
}
