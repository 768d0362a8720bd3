// A pi extension that adds the Workbench's server as a provider, for one start of pi. The environment describes it.
export default function (pi) {
  const env = process.env;
  pi.registerProvider("workbench", {
    baseUrl: env.WORKBENCH_AGENT_URL,
    apiKey: "$WORKBENCH_AGENT_KEY",
    api: "openai-completions",
    models: [
      {
        id: env.WORKBENCH_AGENT_MODEL,
        name: env.WORKBENCH_AGENT_MODEL,
        reasoning: false,
        input: env.WORKBENCH_AGENT_INPUT.split(","),
        cost: { input: 0, output: 0, cacheRead: 0, cacheWrite: 0 },
        contextWindow: Number(env.WORKBENCH_AGENT_CONTEXT),
        maxTokens: Number(env.WORKBENCH_AGENT_MAX_TOKENS),
      },
    ],
  });
}
