// The images that go with the prompt: picked or pasted, shown small, and taken away by a click.

import { setStatus } from "./status.js";

const MAX_BYTES = 6_000_000;  // In base64, about the most that a request may hold.

const $ = (id) => document.getElementById(id);
const isOffered = () => !$("images").parentElement.hidden;
let urls = [];

export const chosenImages = () => (isOffered() ? urls : []);

export function showImages(chosen = urls) {
  urls = chosen;
  $("thumbnails").hidden = !chosenImages().length;
  $("thumbnails").replaceChildren(...urls.map((src, at) => {
    const button = Object.assign(document.createElement("button"), { type: "button", title: "Remove this image" });
    button.append(Object.assign(new Image(), { src, alt: `Remove image ${at + 1}` }));
    button.onclick = () => showImages(urls.filter((_, other) => other !== at));
    return button;
  }));
}

export function offerImages(offered) {
  $("images").parentElement.hidden = !offered;
  showImages();
}

const dataUrlOf = (file) => new Promise((resolve, reject) => {
  const reader = new FileReader();
  reader.onload = () => resolve(reader.result);
  reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
  reader.readAsDataURL(file);
});

async function add(files) {
  try {
    for (const file of files) {
      if (file.size + 0.75 * urls.join("").length > MAX_BYTES) throw new Error(`With ${file.name}, the images are over 6 MB.`);
      const url = await dataUrlOf(file);
      showImages([...urls, url]);
    }
  } catch (error) {
    setStatus({ notice: { text: error.message, isError: true } });
  }
}

$("images").onchange = () => {
  add([...$("images").files]);
  $("images").value = "";
};
$("prompt").onpaste = ({ clipboardData }) => {
  if (isOffered()) add([...clipboardData.files].filter(({ type }) => type.startsWith("image/")));
};
