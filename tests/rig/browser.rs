//! Real Chromium, through WebDriver. The few calls that are needed are less code than a runtime for a client library.

use std::process::Stdio;
use std::sync::LazyLock;

use base64::Engine;
use serde_json::{Value, json};

use super::Rest;
use super::machine::{command, free_port, new_folder, run, servers, wait_for};

/// The page whose buttons and text count: an open dialog, or else all of it.
const FRONT: &str = "(document.querySelector('dialog[open]') ?? document.body)";

static DRIVER: LazyLock<String> = LazyLock::new(|| {
    run(servers().args(["install", "chromium:chromium", "chromedriver:chromium-driver"]));
    let (port, mut driver) = (free_port(), command("chromedriver"));
    driver.arg(format!("--port={port}")).stdout(Stdio::null()).stderr(Stdio::null());
    std::mem::forget(driver.spawn().unwrap());
    let url = format!("http://127.0.0.1:{port}");
    wait_for("chromedriver", || Rest(url.clone()).try_call("GET", "/status", &Value::Null).is_some());
    url
});

pub struct Browser(Rest);

impl Browser {
    pub const TAB: &str = "\u{e004}";
    pub const ENTER: &str = "\u{e007}";
    pub const ESCAPE: &str = "\u{e00c}";

    pub fn open(url: &str) -> Browser {
        let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update \
            --disable-sync --disable-dev-shm-usage --no-proxy-server";
        let mut flags = Vec::from_iter(flags.split(' ').map(str::to_owned));
        flags.push("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1".into());
        flags.push(format!("--user-data-dir={}", new_folder("chromium").display()));
        // SAFETY: it touches no memory.
        flags.extend((unsafe { libc::geteuid() } == 0).then(|| "--no-sandbox".into()));
        let wanted =
            json!({ "goog:chromeOptions": { "args": flags }, "goog:loggingPrefs": { "browser": "ALL" } });
        let (status, session) = Rest(DRIVER.clone()).call(
            "POST",
            "/session",
            &json!({ "capabilities": { "alwaysMatch": wanted } }),
        );
        assert_eq!(status, 200, "{session}");
        let browser =
            Browser(Rest(format!("{}/session/{}", *DRIVER, session["value"]["sessionId"].as_str().unwrap())));
        browser.emulate(1200, "light");
        browser.go(url);
        browser
    }

    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        let (status, mut reply) = self.0.call("POST", path, &body);
        assert_eq!(status, 200, "{path}: {}", reply["value"]["message"]);
        reply["value"].take()
    }

    fn devtools(&self, command: &str, params: Value) -> Value {
        self.post("/goog/cdp/execute", json!({ "cmd": command, "params": params }))
    }

    pub fn go(&self, url: &str) {
        self.post("/url", json!({ "url": url }));
    }

    pub fn emulate(&self, width: u32, scheme: &str) {
        self.devtools(
            "Emulation.setDeviceMetricsOverride",
            json!({ "width": width, "height": 760, "deviceScaleFactor": 1, "mobile": false }),
        );
        self.devtools(
            "Emulation.setEmulatedMedia",
            json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] }),
        );
    }

    #[track_caller]
    pub fn evaluate(&self, expression: &str) -> Value {
        self.post("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
    }

    pub fn text(&self) -> String {
        self.evaluate(&format!("{FRONT}.innerText")).as_str().unwrap().to_owned()
    }

    #[track_caller]
    pub fn shows(&self, words: &[&str]) {
        wait_for(&format!("the page to show {words:?}"), || {
            let text = self.text();
            words.iter().all(|word| text.contains(word))
        });
    }

    #[track_caller]
    pub fn loses(&self, word: &str) {
        wait_for(&format!("{word:?} to leave the page"), || !self.text().contains(word));
    }

    /// The first button or link with that text, or field with that name.
    fn control(&self, label: &str) -> Option<String> {
        let all = format!("[...{FRONT}.querySelectorAll('a, button:enabled, input, textarea')]");
        let found =
            self.evaluate(&format!("{all}.find(it => (it.name || it.innerText) == {})", json!(label)));
        Some(format!("/element/{}", found.as_object()?.values().next()?.as_str()?))
    }

    #[track_caller]
    fn work(&self, label: &str, verb: &str, body: Value) {
        wait_for(&format!("the control {label:?}"), || {
            self.control(label)
                .is_some_and(|path| self.0.call("POST", &format!("{path}/{verb}"), &body).0 == 200)
        });
    }

    #[track_caller]
    pub fn click(&self, label: &str) {
        self.work(label, "click", json!({}));
    }

    #[track_caller]
    pub fn fill(&self, name: &str, text: &str) {
        self.work(name, "clear", json!({}));
        self.work(name, "value", json!({ "text": text }));
    }

    pub fn press(&self, key: &str) {
        let actions = ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key }));
        self.post("/actions", json!({ "actions": [{ "type": "key", "id": "keys", "actions": actions }] }));
    }

    pub fn focus(&self) -> Value {
        self.evaluate("document.activeElement.innerText")
    }

    /// With the keyboard alone.
    #[track_caller]
    pub fn tab_to(&self, label: &str) {
        wait_for(&format!("the focus to reach {label:?}"), || {
            self.press(Browser::TAB);
            self.focus() == label
        });
    }

    /// Wide and light, and narrow and dark, into `target/screenshots`. Neither may scroll sideways.
    #[track_caller]
    pub fn shoot(&self, name: &str) {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/target/screenshots");
        std::fs::create_dir_all(folder).unwrap();
        for (width, scheme, background) in
            [(360, "dark", "rgb(15, 21, 25)"), (1200, "light", "rgb(244, 246, 248)")]
        {
            self.emulate(width, scheme);
            let image = self.devtools("Page.captureScreenshot", json!({}));
            let image =
                base64::engine::general_purpose::STANDARD.decode(image["data"].as_str().unwrap()).unwrap();
            std::fs::write(format!("{folder}/{name}-{scheme}.png"), image).unwrap();
            assert_eq!(self.evaluate("getComputedStyle(document.body).backgroundColor"), background);
            assert_eq!(
                self.evaluate("document.documentElement.scrollWidth <= innerWidth"),
                true,
                "{name} at {width}"
            );
        }
    }

    /// No script has failed, nothing has met the page's policy, and all came from the page's own origin.
    #[track_caller]
    pub fn assert_clean(&self) {
        let log = self.post("/se/log", json!({ "type": "browser" }));
        let complaints = log
            .as_array()
            .unwrap()
            .iter()
            .filter(|entry| entry["level"] == "SEVERE" && entry["source"] != "network");
        assert_eq!(Vec::from_iter(complaints), Vec::<&Value>::new());
        let origins =
            "[...new Set(performance.getEntriesByType('resource').map(it => new URL(it.name).origin))]";
        assert_eq!(self.evaluate(origins), json!([self.evaluate("location.origin")]));
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let text = json!({ "script": "return document.body.innerText", "args": [] });
            let log = self.0.try_call("POST", "/se/log", &json!({ "type": "browser" }));
            eprintln!("--- the page\n{:?}\n{log:?}", self.0.try_call("POST", "/execute/sync", &text));
        }
        self.0.try_call("DELETE", "", &Value::Null);
    }
}
