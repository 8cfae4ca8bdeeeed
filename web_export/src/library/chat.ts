/** The entry point of disco-chat.js: messages to tokens, as disco_py.data renders them. */

import { Template } from "@huggingface/jinja";
import type { Message } from "./api";
import type { Tokenizer } from "./tokenizer";

/** Training shows templates this day, 1 January 2025, so that is the one the model knows. */
const DATE: Record<string, string> = {
  ...{ Y: "2025", y: "25", m: "01", d: "01", "-m": "1", "-d": "1", H: "00", M: "00", S: "00" },
  ...{ B: "January", b: "Jan", A: "Wednesday", a: "Wed", "%": "%" },
};
const MARK = "an-answer-7f3a9c";

export class Chat {
  private readonly template: Template;

  constructor(
    source: string,
    private readonly tokenizer: Tokenizer,
  ) {
    // Python's Jinja unifies line ends. This one's own strftime_now cannot be replaced.
    const unified = source.replace(/\r\n?/g, "\n");
    this.template = new Template(unified.replace(/\bstrftime_now\b/g, "strftime_fixed"));
  }

  render(messages: readonly Message[], askForAnswer = true): string {
    if (!messages.length || !messages.every(isMessage)) {
      throw new TypeError('A chat is one or more messages like { role: "user", content: "Hi" }.');
    }
    return this.template.render({
      ...this.tokenizer.specialTokens,
      messages,
      tools: null,
      add_generation_prompt: askForAnswer,
      strftime_fixed: (format: string) => format.replace(/%(-?.)/g, (all, key) => DATE[key] ?? all),
    });
  }

  /** The ids of a chat, less the fewest oldest exchanges that keep it from fitting in `room`. */
  fit(messages: readonly Message[], room: number): { ids: number[]; dropped: number } {
    const starts = [...messages.keys()].filter((index) => messages[index]?.role === "user");
    const from = (exchange: number) => {
      const dropped = exchange && starts[exchange] - starts[0];
      const kept = messages.toSpliced(starts[0], dropped);
      return { ids: this.tokenizer.encodeBare(this.render(kept)), dropped };
    };
    const whole = from(0);
    if (whole.ids.length <= room || starts.length < 2) return whole;
    let [tooLong, enough] = [0, starts.length - 1];
    while (enough - tooLong > 1) {
      const middle = (tooLong + enough) >> 1;
      if (from(middle).ids.length > room) tooLong = middle;
      else enough = middle;
    }
    return from(enough);
  }

  /** The special token that the template closes an answer with, if it does. */
  endOfTurn(): number | undefined {
    const exchange = [
      { role: "user", content: "?" },
      { role: "assistant", content: MARK },
    ];
    const after = this.render(exchange, false).split(MARK)[1] ?? "";
    const [id] = this.tokenizer.encodeBare(after.trimStart());
    return this.tokenizer.specialIds.has(id) ? id : undefined;
  }
}

function isMessage(message: Message): boolean {
  return typeof message?.role === "string" && typeof message.content === "string";
}
