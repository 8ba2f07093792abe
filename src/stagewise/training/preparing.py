"""What must be learnt from examples before the first tree, wherever their rows are."""

from collections.abc import Set

from stagewise.data.learning import fit_schema, read_part, resume_schema
from stagewise.data.schema import Schema
from stagewise.data.table import Table
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.model.fitted import FittedModel
from stagewise.parts import Parts
from stagewise.training.examples import HeldOut, TrainingData
from stagewise.training.parted import (
    AnyData,
    AnyExamples,
    AnyHeldOut,
    PartedData,
    PartedExamples,
    PartedHeldOut,
    in_parts,
    is_in_memory,
)


def prepare(examples: AnyExamples, loss: BaseLoss, categorical: Set[int], seed: int) -> AnyData:
    """Learn a schema and an intercept from these examples alone."""
    intercept, parted = loss.intercept(examples.known), in_parts(examples)
    evidence = parted.evidence(loss, intercept, seed)
    schema, inputs = fit_schema(examples.source, parted.chosen, categorical, evidence)
    return _assemble(examples, parted, schema, inputs, intercept)


def resume(examples: AnyExamples, loss: BaseLoss, earlier: FittedModel, seed: int) -> AnyData:
    """Return the examples as the model that they go on training saw them."""
    schema, intercept, parted = earlier.schema, earlier.forest.intercept, in_parts(examples)
    inputs = resume_schema(schema, parted.chosen, parted.evidence(loss, intercept, seed))
    return _assemble(examples, parted, schema, inputs, intercept)


def hold_out(examples: AnyExamples, schema: Schema) -> AnyHeldOut:
    """Return examples with the inputs that a model with this schema predicts from."""
    if is_in_memory(examples):
        return HeldOut(examples, examples.read(schema))
    parted = in_parts(examples)
    inputs = parted.chosen.then(lambda part: read_part(schema, part, {}))
    return PartedHeldOut(examples, parted.as_table(schema, inputs))


def _assemble(
    examples: AnyExamples,
    parted: PartedExamples,
    schema: Schema,
    inputs: Parts[Table],
    intercept: Array,
) -> AnyData:
    if is_in_memory(examples):
        return TrainingData(examples, schema, inputs.gather()[0], intercept)
    return PartedData(examples, schema, parted.as_table(schema, inputs), intercept)
