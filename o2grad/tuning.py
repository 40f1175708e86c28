"""The constants that choose between routes. They change time, memory and rounding, and no more.

The code reads them from the one object `tuning`. Tests set them with the `tune` fixture, so that
small models take the routes of large ones. A *cost* counts the arithmetic operations of a matrix
product that would take as long. A *size* counts entries.
"""

from dataclasses import dataclass


@dataclass(slots=True)
class Tuning:
    """Sizes and cost estimates, from profiles of the workloads in `benchmarks/`."""

    # The cost model
    memory_pass_cost: int = 40
    """The cost of reading or writing one entry."""
    call_cost: int = 10**6
    """The cost of one push or pull besides its arithmetic, most of which is Python's."""
    target_cost: int = 10**7
    """The cost of the calls that assemble the blocks with one target, however small."""
    mixing_cost: int = 5 * 10**7
    """The cost of the extra calls that turn responses to output seeds into those per parameter."""
    dense_planning_cost: int = 10**8
    """The cost of planning a dense read."""
    dense_gain: int = 6
    """How many times faster a dense read is than P Hessian-vector products."""
    eigh_cost: int = 30
    """The cost of all eigenpairs of a small n × n matrix in float64, divided by n³."""
    lanczos_step_cost: int = 3 * 10**6
    """A Lanczos step's overhead for each push or pull in it. It sets the width of the block."""

    output_seeds: bool | None = None
    """Overrides the costs: whether to seed a layer's outputs wherever that is exact, or never."""
    mix_first: bool | None = None
    """Overrides the costs: the answer of `BlockRow.mixes_first`."""
    curvature_seeds: bool | None = None
    """Overrides the costs: whether to seed at the curvature wherever that is exact, or never."""

    # Chunks of seeds
    chunk_tensor_bytes: int = 2**22
    """The largest tensor of a chunk, which should stay near the cache."""
    chunk_total_bytes: int = 48 * 2**20
    """All the tensors of a chunk together."""
    dense_chunk_factor: int = 2
    """A dense read's chunks are this much larger, since each takes many calls to assemble."""
    seed_minor_least_seeds: int = 16
    """The fewest seeds with which a chunk is seed-minor: has its seeds innermost in memory."""
    seed_minor_exit_factor: int = 12
    """A step that must leave the seed-minor order loses this many times what others gain in it."""
    seed_minor_convolution_cost: int = 5 * 10**7
    """The cost that the seed-minor order adds to each convolution, however few the seeds."""
    zero_search_entries: int = 2**17
    """In smaller tensors, looking for channels of zeros takes longer than multiplying them."""

    # Assembly
    tile_entries: int = 2**20
    """The size of one tile of the Hessian, or of the operands that it is multiplied out from."""
    joined_entries: int = 2**18
    """Up to this size, neighbouring parameters' cotangents are joined and multiplied at once."""
    mirror_terms: int = 24
    """A tile that sums fewer terms is computed faster than its mirror image is copied."""
    triangle_terms: int = 128
    """From this many terms on, half of each square in a weight's own block is mirrored too."""
    triangle_rows: int = 64
    """The rows of such a square that are computed at once."""
    file_tile_entries: int = 2**22
    """The size of the square of a file that is mirrored at one time."""
    sample_gradient_entries: int = 2**22
    """The per-sample gradients that the diagonal forms at one time."""
    deferred_samples: int = 256
    """With this many samples, a batch's arithmetic outweighs a pass over a weight's block."""
    deferred_bytes: int = 2**23
    """The memory that smaller batches may hold while they wait to share that pass."""
    held_rows_bytes: int = 2**26
    """The rows of ``Vᵀ`` that a dense read with seeds at the curvature holds at one time."""

    # Rewrites of the plan
    most_interacting_calls: int = 4
    """Past this many calls that share a parameter and interact, all are seeded at once."""
    most_sample_groups: int = 32
    """Past this many groups of samples in one loss, planning a pass for each takes too long."""
    unlinking_factor: int = 30
    """A block row this many times dearer than one seed is tested for targets of other batches."""
    fused_norm_least_positions: int = 8
    """With fewer positions, a fused BatchNorm gains only in the seed-minor order."""
    fused_norm_bytes: int = 2**25
    """The memory that all fused BatchNorms together may hold."""
    pooled_patch_entries: int = 2**22
    """The largest patches with which a convolution is seeded after its pooling."""

    # Operations and kernels
    unfold_entries: int = 2**21
    """Past this size, a convolution's patches are formed only if samples must be kept apart."""
    channels_last_entries: int = 2**15
    """From this size on, a batch of images on the CPU has its channels innermost in memory."""
    channels_last_channels: int = 16
    """With fewer channels it does not, since a broadcast along so few is not vectorised."""
    heavy_weight_factor: float = 4
    """A convolution's weight that is this many times its image's size is too dear to reorder."""
    single_product_cost: int = 10**7
    """From this cost for each step, products gain nothing from sweeping several vectors at once."""
    convolution_matrix_entries: int = 2**14
    """A convolution may be applied as a dense matrix of at most this size."""
    convolution_matrix_waste: int = 8
    """That matrix may take this many times the arithmetic, as convolving few channels is slow."""
    widened_entries: int = 2**17
    """From this size on, a seed-minor convolution to few channels takes several pixels at once."""
    fibre_matrix_width: int = 64
    """For a softmax or norm this narrow, a matrix per fibre beats several passes over the seeds."""
    fibre_matrix_entries: int = 2**19
    """The size of all those matrices of one operation."""
    fibre_matrix_seed_minor_share: float = 1 / 4
    """The share of `fibre_matrix_width` up to which they also win in the seed-minor order."""
    pooling_matrix_side: int = 128
    """Past this height or width, average pooling is slower as two matrices than by its kernel."""
    onednn_multiplications: int = 2**21
    """In smaller products, calling oneDNN costs more than it saves."""
    onednn_huge_entries: int = 2**24
    """From a factor this large, as in a language model's head, oneDNN wins on AMD's AVX2 too."""
    flat_product_ratio: int = 4
    """A product is cut into a batch if each part still has this many columns for each row."""
    shuffle_entries: int = 2**15
    """Smaller tensors are transposed by a plain copy."""
    triton_tile_side: int = 64
    """The side of the Triton kernel's tiles."""
    triton_trial: tuple[int, int, int] = (12, 250, 50)
    """Channels, inputs and samples on which that kernel is tried. None is a multiple of a tile."""

    # Spectra
    direct_solve_rank: int = 3000
    """Past this size of the core, `solve` tries iterating before it takes the eigenvectors."""
    gram_least_terms: int = 256
    """With fewer terms summed at a time, the passes over a Gram matrix outweigh its arithmetic."""
    deflation_least_units: int = 8
    """With fewer units, looking for each one's null directions costs more than it saves."""
    eigenvector_entries: int = 2**22
    """The part of the eigenvectors that is formed at one time."""
    lanczos_roomy_vectors: int = 256
    """A larger Lanczos basis needs fewer restarts, so it grows to this many vectors if they fit."""
    lanczos_roomy_entries: int = 2**24
    """The size within which those vectors must fit."""
    lanczos_most_entries: int = 2**30
    """Past this size the basis shrinks to a few blocks, and the search takes more products."""
    krylov_sum_terms: int = 2**15
    """Longer vectors are summed in parts: BLAS loses digits in a float32 sum of more terms, and a
    float64 copy of a whole vector may not fit."""

    # The rest
    identity_product_size: int = 128
    """Up to this many parameters, `Lyapunov` takes products with the identity, not a dense read."""
    tangent_spread: float = 8.0
    """The logarithm of how far the whole tangent map's columns may grow apart between two QRs."""
    planner_cuts: int = 384
    """The most places at which `recompute` considers ending a segment."""
    planner_states: int = 48
    """The most trade-offs between memory and work that `recompute` keeps at each cut."""
    progress_delay: float = 2
    """The seconds after which a read shows its bar, unless that is set on or off."""
    advice_seconds: float = 60
    """A read that will take longer than this says what is cheaper."""
    forecast_probe_cost: int = 3 * 10**8
    """A forecast runs no independence probe whose sweep costs more for each seed."""
    forecast_dry_run_cost: int = 10**11
    """It measures the memory of a read of up to this cost by a dry run, and else estimates it."""


tuning = Tuning()
