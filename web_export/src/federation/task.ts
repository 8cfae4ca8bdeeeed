/** What a tab reads of a task. The aggregator sends it whole, with every default filled in. */

export interface DataSpec {
  holdout: number;
  columns: Record<string, string | null>;
  templates: Record<string, string | null>;
  chat_template: string | null;
  truncate: boolean;
  packing: boolean;
  padding_side: "left" | "right";
}

export interface Task {
  id: string;
  title: string;
  description: string;
  model: {
    preset: string | null;
    pretrained?: string | null;
    lora?: object | null;
    context_length: number;
    dropout: number;
  };
  data: DataSpec;
  training: {
    batch_size: number;
    gradient_accumulation: number;
    steps_per_round: number;
    warmup: number;
    decay: number;
    eval_batches: number;
  };
  federation: { rounds: number; min_participants: number; updates: "compact" | "lossless" };
  privacy: { secure_aggregation: boolean; dp?: { epsilon: number; delta: number } | null };
}

/** The most tokens that one participant trains on in a round. */
export function roundTokens({ training, model }: Task): number {
  const rows = training.batch_size * training.gradient_accumulation;
  return training.steps_per_round * rows * model.context_length;
}

/** Whether two tasks are the same but for their rounds, which a run may raise. */
export function isSameTask(a: Task, b: Task): boolean {
  const text = (task: Task) =>
    JSON.stringify({ ...task, federation: { ...task.federation, rounds: 0 } });
  return text(a) === text(b);
}

/** Why the aggregator could see a participant's own update, if it could. */
export function whyUnmasked({ privacy, federation }: Task, floor = 1): string | undefined {
  if (!privacy.secure_aggregation) return "has secure aggregation off";
  if (Math.max(floor, federation.min_participants) < 2) return "lets a round have one participant";
}
