// As agent_sdks.py, for Vercel's AI SDK. It is read from standard input, in the folder of its packages.
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, jsonSchema, stepCountIs, streamText, tool } from "ai";

const model = createOpenAI({ baseURL: `${process.argv.at(-1)}/v1`, apiKey: "-" })("tiny");
const schema = { type: "object", properties: { city: { type: "string" } }, required: ["city"] };

for (const ask of [generateText, streamText]) {
  const [messages, answers, cities] = [[], [], []];
  const execute = async ({ city }) => (cities.push(city), "Noon");
  const tools = { clock: tool({ inputSchema: jsonSchema(schema), execute }) };
  for (const content of ["Tell me of the river.", "What time is it in Oslo?", "And the garden?"]) {
    messages.push({ role: "user", content });
    const result = await ask({ model, messages, tools, stopWhen: stepCountIs(3) });
    answers.push(await result.text);
    messages.push(...(await result.responseMessages));
  }
  console.log(JSON.stringify({ title: ask.name, answers, cities }));
}
