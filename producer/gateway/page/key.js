// The field for the API key. It stays hidden until the gateway asks for a key.

import { storedKey } from "./storage.js";

const field = document.getElementById("key");

export const apiKey = () => field.value.trim();

export function askForKey() {
  field.parentElement.hidden = false;
}

field.value = storedKey.read() ?? "";
field.parentElement.hidden = !field.value;
field.addEventListener("input", () => storedKey.write(field.value));
