// The panel with the alternatives of the token that is picked: when it opens and closes, and where.

import { alternativesOf } from "./alternatives.js";

const MARGIN_PX = 8;

const $ = (id) => document.getElementById(id);
const canHover = matchMedia("(hover: hover)");
let picked = null;  // Its `node`, and a function that gives its `tokens`.
let dismissed = null;  // The node whose panel was closed. The mouse must leave it to open it again.

// Level with the start of the reply, or as near to that as leaves the whole panel on screen.
function place() {
  if (!picked) return;
  const lowest = innerHeight - $("panel").offsetHeight - MARGIN_PX;
  const top = Math.max(MARGIN_PX, Math.min($("side").getBoundingClientRect().top, lowest));
  $("panel").style.setProperty("--top", `${top}px`);
}

// Draws the panel anew, if it is this node's.
export function refreshPanel(node) {
  if (node !== picked?.node) return;
  $("alternatives").replaceChildren(alternativesOf(picked.tokens()));
  $("panel").hidden = false;
  place();
}

export function closePanel() {
  picked?.node.classList.remove("shown");
  picked = null;
  $("alternatives").replaceChildren();
  $("panel").hidden = true;
}

function dismiss() {
  if (picked?.node.matches(":hover")) dismissed = picked.node;
  closePanel();
}

const showPicked = () => picked?.node.scrollIntoView({ block: "nearest" });

export function makePickable(node, tokens) {
  const pick = () => {
    if (node === picked?.node) return;
    picked?.node.classList.remove("shown");
    picked = { node, tokens };
    node.classList.add("shown");
    refreshPanel(node);
  };
  node.tabIndex = 0;
  // Scrolling must pick nothing: not by the finger that swipes, nor under a mouse that lies still.
  node.onpointermove = ({ pointerType }) => {
    if (pointerType === "mouse" && canHover.matches && node !== dismissed) pick();
  };
  node.onpointerleave = () => { dismissed = null; };
  node.onclick = () => {
    pick();
    showPicked();
  };
  node.onfocus = () => { if (node.matches(":focus-visible")) node.click(); };
}

$("close").onclick = dismiss;
addEventListener("keydown", ({ key }) => { if (key === "Escape") dismiss(); });
// In a low window the panel lies over a corner of the form.
$("form").addEventListener("focusin", () => {
  if ($("panel").getBoundingClientRect().top < $("form").getBoundingClientRect().bottom) closePanel();
});
addEventListener("scroll", place);
new ResizeObserver(place).observe($("form"));
addEventListener("resize", place);
screen.orientation?.addEventListener("change", () => requestAnimationFrame(showPicked));
