"""Changing a database's extractor, training one on scrambled photos, and auditing the schemes."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from encdb.cli import options
from encdb.cli.options import PATH, POSITIVE
from encdb.cli.output import announce_compiling, note, print_json, print_table, progress, say
from encdb.cli.passphrases import unlock
from encdb.text import counted

labels_option = click.option("--labels", type=PATH, help="A file of classes, in place of subfolders.")
seed_option = click.option("--seed", type=click.IntRange(min=0), metavar="N", help="Default: 0.")


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


@click.command()
@options.location_argument
@options.key_option
@click.option("--extractor", metavar="SPEC", help="The new extractor, as in 'encdb init'.")
@click.option("--model", type=PATH, help="Or a file from 'encdb train'.")
def reindex(location: str, key_file: Path | None, extractor: str | None, model: Path | None) -> None:
    """Compute every vector again, with another extractor.

    It works from the stored images and commits once, so an interruption changes nothing.
    """
    from encdb.extractors import build, scrambled

    if (extractor is None) == (model is None):
        raise click.UsageError("give either --extractor or --model")
    key = unlock(key_file)[0]
    db = options.open_database(location, key)
    with progress(f"Reindexing {counted(len(db), 'photo')}"):
        made = scrambled.from_model(model, key) if model else build(str(extractor))
        db.reindex(made)
    say(f"Reindexed {counted(len(db), 'photo')} with {made.name}.")


@click.command()
@click.argument("folder", type=PATH)
@click.option("--preset", type=click.Choice(["vit-eir", "hybrid-densenet"]), required=True, help="The system.")
@click.option("-o", "--output", type=PATH, help="The model file. Default: PRESET.safetensors.")
@options.key_option
@labels_option
@click.option("--epochs", type=POSITIVE, metavar="N", help="Passes over the photos.")
@click.option("--batch-size", type=POSITIVE, metavar="N", help="Default: 64.")
@seed_option
@click.option("--device", help="cpu, cuda or mps. Default: the best present.")
@click.option("--backbone", help="A timm name, or for vit-eir 'small'.")
@click.option("--pretrained", type=PATH, metavar="FOLDER", help="The backbone's weights, in place of the hub.")
@click.option("--size", type=POSITIVE, metavar="N", help="The side of a scrambled photo, in pixels.")
@click.option("--dim", type=POSITIVE, metavar="N", help="The length of a vector.")
@click.option("--grid", type=POSITIVE, metavar="N", help="vit-eir: blocks along each side.")
@click.option("--steps", help="hybrid-densenet: the cipher's steps, joined by +.")
@click.option("--raw", is_flag=True, default=None, help="hybrid-densenet: feed the scrambled values as they are.")
@click.option("--inverted/--no-inverted", default=None, help="hybrid-densenet: use inverted residual blocks.")
def train(folder: Path, output: Path | None, key_file: Path | None, **settings: Any) -> None:
    """Train a model for a host that sees only scrambled photos.

    Each subfolder of FOLDER is a class. After an interruption, the same command resumes from the last epoch.
    """
    from encdb.extractors import scrambled

    key = unlock(key_file)[0]
    output = output or Path(f"{settings['preset']}.safetensors")
    announce_compiling()
    with progress("Reading photos") as advance:

        def show(now: scrambled.Progress) -> None:
            stage = f"Epoch {now.epoch} of {now.epochs}, loss {now.loss:.3f}"
            advance(stage, now.step, now.steps)
            if now.step * now.epochs == now.epoch * now.steps and not sys.stderr.isatty():
                note(stage)

        scrambled.train(folder, output, key, progress=show, **_given(settings))
    say(f"Wrote {output}. Next: encdb init DB --model {output}")


@click.command()
@click.argument("sample", type=PATH)
@labels_option
@click.option("--extractor", metavar="SPEC", help="Default: dinov2.")
@click.option("--known", type=POSITIVE, metavar="N", help="How many of the photos the observer already has.")
@click.option("--epsilon", type=float, help="The hash layer's budget for each bit. Default: 8.")
@click.option("--limit", type=POSITIVE, metavar="N", help="Use at most this many of the sample. Default: 2000.")
@seed_option
@options.json_option
def audit(sample: Path, as_json: bool, **settings: Any) -> None:
    """Measure what each scheme gives away, on your own data.

    SAMPLE is a folder of photos, whose subfolders are categories, or a .npy file. The audit builds throwaway
    databases under keys of its own.
    """
    from encdb.audit import audit, table

    announce_compiling()
    with progress("Auditing") as advance:
        findings = audit(sample, progress=lambda stage: advance(stage, 0, None), **_given(settings))
    if as_json:
        print_json(map(asdict, findings))
    else:
        print_table(*table(findings))
