/** Loss by round. */

import uPlot from "uplot";
import type { RoundMetrics } from "../federation/messages";
import { formatLoss } from "./parts";

const HEIGHT = 220;
/** Dashes tell the lines apart where colours do not. */
const LINES = [
  { key: "train_loss", label: "Training", colour: "--accent", dash: [] },
  { key: "held_out_loss", label: "Held out", colour: "--second", dash: [7, 4] },
  { key: "eval_loss", label: "Public set", colour: "--muted", dash: [2, 3] },
] as const;

const colourOf = (name: string) => () => getComputedStyle(document.body).getPropertyValue(name);

export class LossChart {
  private readonly rounds: RoundMetrics[] = [];
  private plot: uPlot | undefined;

  constructor(private readonly box: HTMLElement) {
    new ResizeObserver(() => this.plot?.setSize(this.size())).observe(box);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.draw(true));
  }

  add(rounds: RoundMetrics[]): void {
    for (const round of rounds) this.rounds.push(round);
    if (rounds.length) this.draw();
  }

  private size() {
    return { width: this.box.clientWidth, height: HEIGHT };
  }

  private draw(afresh = false): void {
    const { rounds, box } = this;
    const lines = LINES.filter(({ key }) => rounds.some((round) => round[key] !== null));
    box.hidden = !lines.length;
    if (box.hidden) return;
    const series = lines.map(({ key }) => rounds.map((round) => round[key]));
    const data: uPlot.AlignedData = [rounds.map(({ round }) => round), ...series];
    const ends = series.map((all) => [all.find(Boolean), all.findLast(Boolean)].map(formatLoss));
    const told = lines.map(({ label }, index) => `${label}: from ${ends[index].join(" to ")}.`);
    box.ariaLabel = `Loss by round. ${told.join(" ")}`;
    if (!afresh && this.plot?.series.length === data.length) {
      this.plot.setData(data);
      return;
    }
    const faint = { stroke: colourOf("--line"), width: 1 };
    const axis = { stroke: colourOf("--muted"), grid: faint, ticks: faint };
    const wholeNumbers = [1, 10, 100, 1e3, 1e4, 1e5].flatMap((unit) => [unit, 2 * unit, 5 * unit]);
    const options: uPlot.Options = {
      ...this.size(),
      scales: { x: { time: false, range: (_, low, high) => [low, Math.max(high, low + 1)] } },
      cursor: { drag: { x: false }, y: false },
      axes: [
        { ...axis, incrs: wholeNumbers, size: 30 },
        { ...axis, size: 44 },
      ],
      series: [
        { label: "Round", value: (_, round) => round ?? rounds[rounds.length - 1].round },
        ...lines.map(({ key, label, colour, dash }): uPlot.Series => {
          const value = (_: uPlot, loss: number | null) =>
            formatLoss(loss ?? rounds[rounds.length - 1][key]) ?? "";
          const line = { stroke: colourOf(colour), dash: [...dash], width: 2, spanGaps: true };
          return { label, value, ...line, points: { fill: colourOf(colour), size: 4 } };
        }),
      ],
    };
    this.plot?.destroy();
    this.plot = new uPlot(options, data, box);
  }
}
