//! The configuration, one typed object at a time. A change edits the current document as a TOML tree, and
//! has that read and applied like any other, so that there is one set of rules. Runs on Tokio.

mod describe;
mod kinds;
mod rpc;
mod tables;

use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use forebay_control::v1::{ApplyResponse, Settings, Volume};
use forebay_document::{Document, Lines};
use toml::Table;

pub(super) use rpc::server;

use self::kinds::Kind;
use crate::access::Role;
use crate::access::view;
use crate::error::{Error, clip};
use crate::reconcile::{ChangeOptions, Reconciler};

// limit: config.default-page
const DEFAULT_PAGE: usize = 100;
// limit: config.page
const MAX_PAGE: usize = 1000;

fn missing<K: Kind>(name: &str) -> Error {
    Error::NoObject { kind: K::KIND, name: clip(name) }
}

fn given<T>(field: &str, object: Option<T>) -> Result<T, Error> {
    object.ok_or_else(|| Error::Invalid(format!("the request has no `{field}`")))
}

/// To a tenant, another's object does not exist.
fn visible<K: Kind>(document: &Document, role: Option<&Role>, name: &str) -> Option<K> {
    let object = K::find(document, name)?;
    match view::scope_of(role) {
        Some(own) => object.for_tenants(own),
        None => Some(object),
    }
}

fn get<K: Kind>(document: &Document, role: Option<&Role>, name: &str) -> Result<K, Error> {
    visible(document, role, &K::canonical(name)?).ok_or_else(|| missing::<K>(name))
}

/// Gives a page, and the token of the next.
fn list<K: Kind>(
    document: &Document,
    role: Option<&Role>,
    size: u32,
    token: &str,
) -> Result<(Vec<K>, String), Error> {
    let prefix = format!("{}>", K::KIND);
    let decoded = URL_SAFE_NO_PAD.decode(token).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    let after = decoded.as_deref().and_then(|it| it.strip_prefix(&prefix)).or(token.is_empty().then_some(""));
    let after =
        after.ok_or_else(|| Error::Invalid("the page_token is not one that this method gave".into()))?;
    let size = if size == 0 { DEFAULT_PAGE } else { MAX_PAGE.min(size as usize) };
    let names = K::names(document);
    let mut rest =
        names.iter().filter(|name| name.as_str() > after).filter_map(|name| visible(document, role, name));
    let page: Vec<K> = rest.by_ref().take(size).collect();
    let next = rest.next().and(page.last()).map(|last| URL_SAFE_NO_PAD.encode(prefix + last.name()));
    Ok((page, next.unwrap_or_default()))
}

/// Applies the current document as `edit` leaves it.
async fn change(
    reconciler: &Reconciler,
    options: ChangeOptions<'_>,
    edit: impl Fn(&Document, &mut Table) -> Result<(), Error>,
) -> Result<(ApplyResponse, Document), Error> {
    let edited = |current: &Document| {
        let mut tree = current.to_string().parse().expect("an export is TOML");
        edit(current, &mut tree)?;
        // Nobody has seen this text, so its lines mean nothing.
        let parsed = forebay_document::parse(tree.to_string().as_bytes(), Path::new(""));
        Ok((parsed.map_err(|error| Error::Invalid(error.message))?.0, Lines::default()))
    };
    reconciler.change(options, edited).await
}

/// Puts `object` in place of the one named `replaced`, or else beside the others. Gives it as it is stored.
async fn put<K: Kind>(
    reconciler: &Reconciler,
    options: ChangeOptions<'_>,
    replaced: Option<String>,
    object: Option<K>,
) -> Result<(ApplyResponse, Option<K>), Error> {
    let edit = |current: &Document, tree: &mut Table| {
        let mut object = given(K::KIND, object.clone())?;
        let name = K::canonical(object.name())?;
        let replaced = replaced.as_ref().map(|old| get::<K>(current, Some(&Role::Admin), old)).transpose()?;
        if replaced.as_ref().map(K::name) != Some(name.as_str()) && K::find(current, &name).is_some() {
            return Err(Error::Exists { kind: K::KIND, name: name.clone() });
        }
        replaced.iter().for_each(|old| object.inherit(old));
        K::store(tree, replaced.as_ref().map_or(name.as_str(), K::name), Some(object));
        Ok(())
    };
    let (reply, document) = change(reconciler, options, edit).await?;
    let name = K::canonical(given(K::KIND, object)?.name())?;
    Ok((reply, K::find(&document, &name)))
}

async fn delete<K: Kind>(
    reconciler: &Reconciler,
    options: ChangeOptions<'_>,
    name: &str,
) -> Result<ApplyResponse, Error> {
    let edit = |current: &Document, tree: &mut Table| {
        let object = get::<K>(current, Some(&Role::Admin), name)?;
        if let Some((volume, _)) = current.volumes.iter().find(|(_, volume)| object.is_needed_by(volume)) {
            return Err(Error::InUse { kind: K::KIND, name: name.into(), volume: volume.clone() });
        }
        K::store(tree, object.name(), None);
        Ok(())
    };
    // Naming a volume to delete says all that a confirmation would.
    let confirm = Vec::from_iter((K::KIND == Volume::KIND).then(|| name.to_owned()));
    Ok(change(reconciler, ChangeOptions { confirm: &confirm, ..options }, edit).await?.0)
}

async fn put_settings(
    reconciler: &Reconciler,
    options: ChangeOptions<'_>,
    settings: Option<Settings>,
) -> Result<(ApplyResponse, Settings), Error> {
    let edit = |_: &Document, tree: &mut Table| {
        for (field, value) in tables::settings(given("settings", settings.clone())?) {
            tables::set(tree, field, value);
        }
        Ok(())
    };
    let (reply, document) = change(reconciler, options, edit).await?;
    Ok((reply, describe::settings(&document)))
}
