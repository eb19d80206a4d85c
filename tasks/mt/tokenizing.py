"""Fits a corpus's two tokenizers, and saves the pairs that are kept as token ids."""

from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq

from models.translation.tokens import SPECIALS
from orchestrator import Context, File, InputError
from tasks.bpe import fit_bpe
from tasks.mt.corpus import Corpus
from tasks.mt.subwords import LONGEST_SENTENCE, Subwords, encode, tidy

_DROPPED = pa.schema(
    [
        ("split", pa.string()),
        ("line", pa.int64()),
        ("reason", pa.string()),
        ("source", pa.string()),
        ("target", pa.string()),
    ]
)


def write_corpus(corpus: Corpus, context: Context) -> None:
    found = corpus.read()
    subwords = Subwords(
        *(
            fit_bpe((tidy(str(pair[side])) for pair in found["train"]), corpus.vocabulary, SPECIALS, prefix_space=True)
            for side in (1, 2)
        )
    )
    subwords.save(context.folder / "tokens")
    if isinstance(corpus.train, File):
        context.note("The first training pair is “{1}” → “{2}”.".format(*found["train"][0]))
    pairs, dropped, summary, trained = [], [], [], {tidy(source) for _, source, _ in found["train"]}
    for split, read in found.items():
        limit = LONGEST_SENTENCE if split == "test" else corpus.max_length
        sources = encode(subwords.source, [pair[1] for pair in read])
        targets = encode(subwords.target, [pair[2] for pair in read])
        kept, reasons = [], Counter[str]()
        for (line, source, target), *ids in zip(read, sources, targets, strict=True):
            reason = "empty side" if not (source and target) else "too long" if max(map(len, ids)) > limit else None
            if reason:
                reasons[reason] += 1
                dropped.append({"split": split, "line": line, "reason": reason, "source": source, "target": target})
            else:
                kept.append(ids)
                pairs.append({"split": split, "source": source, "target": target, "line": line})
        if not kept:
            raise InputError(
                f"no {split} pair has text on both sides within {limit} tokens; raise `max_length` or `vocabulary`."
            )
        pq.write_table(
            pa.table(list(zip(*kept, strict=True)), ["source", "target"]),
            context.folder / "tokens" / f"{split}.parquet",
        )
        overlap = None if split == "train" else sum(tidy(source) in trained for _, source, _ in read)
        summary.append(
            {
                "split": split,
                "pairs": len(kept),
                "too_long": reasons["too long"],
                "empty_side": reasons["empty side"],
                "target_tokens": sum(len(target) - 1 for _, target in kept),
                "also_in_train": overlap,
            }
        )
        (context.note if reasons else print)(
            f"{split}: kept {len(kept):,} pairs; "
            f"dropped {reasons['too long']:,} of over {limit} tokens and {reasons['empty side']:,} with an empty side."
            + " Evaluations still translate the long ones."
            * (split == "valid" and reasons["too long"] > 0)
        )
        if overlap:
            context.note(
                f"{split}: {overlap:,} of {len(read):,} sources also occur in training, which flatters scores."
            )
        context.log({f"{split}_pairs": len(kept), f"{split}_dropped": reasons.total()})
    context.save("pairs", pairs)
    context.save("dropped", pa.Table.from_pylist(dropped, _DROPPED))
    context.save("summary", summary)
