// Runs a turn with a tool through Vercel's AI SDK, and prints what came of it.
//
//   node turn.js URL MODEL

import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [url, name] = process.argv.slice(2);
const settings = { baseURL: `${url}/v1`, apiKey: "unused" };
const runs = {
  whole: [generateText, createOpenAI(settings)(name)],
  streamed: [streamText, createOpenAI(settings)(name)],
  anthropic: [streamText, createAnthropic(settings)(name)],
};
globalThis.AI_SDK_LOG_WARNINGS = false;

const outcomes = {};
for (const [label, [run, model]] of Object.entries(runs)) {
  const cities = [];
  const get_weather = tool({
    description: "Get the weather in a city.",
    inputSchema: z.object({ city: z.string() }),
    execute: ({ city }) => cities.push(city) && "17 C, sunny",
  });
  const result = await run({
    model,
    prompt: "What is the weather in Boston?",
    tools: { get_weather },
    temperature: 0,
    stopWhen: stepCountIs(3),
    maxRetries: 0,
  });
  outcomes[label] = { text: await result.text, cities };
}
console.log(JSON.stringify(outcomes));
