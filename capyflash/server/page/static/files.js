// Reads a file that the user attaches, as text or as a picture that fits the model's context.

import { element, formatCount } from "./dom.js";
import { server } from "./server.js";

const PIXELS_PER_TOKEN = 32 * 32;
const LONGEST_ASPECT = 200; // The server refuses a thinner picture.
const MAX_PICTURE_TOKENS = 4096;
const PICTURE_SHARE_OF_CONTEXT = 1 / 4;
const MAX_BYTES_PER_TOKEN = 16;
const MAX_PROMPT_BYTES = 4 * 2 ** 20;

/** Its message continues a sentence that starts with the file's name. */
export class Refusal extends Error {}

export const pictureTokens = ({ width, height }) => Math.ceil((width * height) / PIXELS_PER_TOKEN);

export function readFile(file) {
  const isPicture = file.type.startsWith("image/") && file.type !== "image/svg+xml";
  return isPicture ? readPicture(file) : readText(file);
}

async function readText(file) {
  if (file.size > (server.context * MAX_BYTES_PER_TOKEN || MAX_PROMPT_BYTES)) {
    throw new Refusal(`is too large for the model's context (${formatCount(file.size)} bytes)`);
  }
  const bytes = await file.arrayBuffer().catch(refuse("could not be read"));
  const text = decodeUtf8(bytes);
  if (text === null || text.includes("\0"))
    throw new Refusal("is neither a picture nor UTF-8 text");
  if (!text.trim()) throw new Refusal("is empty");
  return { name: file.name, text };
}

function decodeUtf8(bytes) {
  try {
    return new TextDecoder("utf-8", { fatal: true }).decode(bytes);
  } catch {
    return null;
  }
}

/** Drawing it anew turns it upright, drops its metadata, and leaves a format that the server reads. */
async function readPicture(file) {
  if (!server.context)
    throw new Refusal("is a picture, which has to wait until the server is ready");
  if (!server.max_picture_tokens)
    throw new Refusal("is a picture, and this server was started without --vision");
  const bitmap = await createImageBitmap(file).catch(
    refuse("is damaged, or in a format that this browser cannot read"),
  );
  if (Math.max(bitmap.width / bitmap.height, bitmap.height / bitmap.width) > LONGEST_ASPECT) {
    throw new Refusal("is too thin for the model to read");
  }
  const tokens = Math.min(
    server.max_picture_tokens,
    MAX_PICTURE_TOKENS,
    server.context * PICTURE_SHARE_OF_CONTEXT,
  );
  const scale = Math.min(1, Math.sqrt(tokens / pictureTokens(bitmap)));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), {
    fillStyle: "white",
    imageSmoothingQuality: "high",
  });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  bitmap.close();
  const lossless = scale === 1 && file.type !== "image/jpeg";
  const url = canvas.toDataURL(lossless ? "image/png" : "image/jpeg", 0.92);
  return { name: file.name, url, width, height, scaled: scale < 1 };
}

const refuse = (reason) => () => Promise.reject(new Refusal(reason));
