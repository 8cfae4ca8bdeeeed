/** Whole messages over one websocket to the aggregator that served this page. */

import { Assembler, frames } from "./frames";
import { type Down, type Envelope, type Of, ProtocolError, type Up } from "./messages";

const WELCOME_MS = 30_000;
/** A page cannot ping. Sending anything makes the system find out whether the peer is gone. */
const HEARTBEAT_MS = 20_000;

/** The connection failed in a way that another try may mend. */
export class Unreachable extends Error {}

export const NO_ANSWER = "The aggregator is not answering.";

export class Channel {
  readonly assembler = new Assembler();
  private readonly socket: WebSocket;
  private readonly unread: Envelope<Down>[] = [];
  private heartbeat: ReturnType<typeof setInterval> | undefined;
  private error: unknown;
  private wake = () => {};

  /** `count` is told the bytes of each frame. */
  constructor(
    hello: Up,
    private readonly count: (up: number, down: number) => void = () => {},
  ) {
    this.socket = new WebSocket(new URL("ws", location.href).href.replace("http", "ws"));
    this.socket.binaryType = "arraybuffer";
    this.socket.onopen = () => this.send({ message: hello });
    this.socket.onclose = () => this.end(new Unreachable(NO_ANSWER));
    this.socket.onmessage = ({ data }) => {
      try {
        this.take(typeof data === "string" ? data : new Uint8Array(data));
      } catch (error) {
        this.end(error);
      }
    };
  }

  async welcome(): Promise<Of<"Welcome">> {
    const timer = setTimeout(() => this.end(new Unreachable(NO_ANSWER)), WELCOME_MS);
    const { message } = await this.receive().finally(() => clearTimeout(timer));
    if (message.type !== "Welcome") throw new ProtocolError("the first message must be a Welcome");
    return message;
  }

  send(envelope: Envelope<Up>): void {
    if (this.error) return;
    for (const frame of frames(envelope)) {
      this.socket.send(frame as Uint8Array<ArrayBuffer>);
      this.count(frame.length, 0);
    }
    // The aggregator ignores this message when it is repeated.
    if (envelope.message.type === "Synced") {
      this.heartbeat ??= setInterval(() => this.send(envelope), HEARTBEAT_MS);
    }
  }

  /** What arrived before the connection ended is still given out: it may be the final model. */
  async receive(): Promise<Envelope<Down>> {
    for (;;) {
      const next = this.unread.shift();
      if (next) return next;
      if (this.error) throw this.error;
      await new Promise<void>((resolve) => {
        this.wake = resolve;
      });
    }
  }

  /** Whether anything has come that training should stop for. */
  get isInterrupted(): boolean {
    const isNews = ({ message }: Envelope<Down>) => ["Status", "Report"].includes(message.type);
    return Boolean(this.error) || !this.unread.every(isNews);
  }

  /** Hangs up, and drops what is unread. `receive` then throws `reason`. */
  close(reason: unknown = new Unreachable(NO_ANSWER)): void {
    this.unread.length = 0;
    this.end(reason);
  }

  private take(frame: Uint8Array | string): void {
    this.count(0, frame.length);
    const whole = this.assembler.feed(frame);
    if (whole?.message.type === "Goodbye") {
      throw new (whole.message.retry ? Unreachable : Error)(whole.message.reason);
    }
    if (whole) this.unread.push(whole);
    this.wake();
  }

  private end(error: unknown): void {
    this.error ??= error;
    clearInterval(this.heartbeat);
    this.socket.onmessage = null;
    this.socket.close();
    this.wake();
  }
}
