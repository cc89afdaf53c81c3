"""Where CuPy 14 differs from NumPy. A test compares each table with the CuPy that is installed."""


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# NumPy's names that CuPy lacks, by module or class.
LACKS = {
    "numpy": names("""
        False_ ScalarType True_ asmatrix block bmat busday_count busday_offset busdaycalendar bytes_
        char character clongdouble complex256 core ctypeslib datetime64 datetime_as_string
        datetime_data dtypes einsum_path emath errstate f2py flexible float128 frompyfunc fromregex
        geomspace get_include getbufsize geterr geterrcall histogram_bin_edges info insert is_busday
        isnat little_endian longdouble ma matrix matvec memmap minmax nanpercentile nanquantile
        ndenumerate nditer nested_iters object_ polyder polydiv polyint rec recarray record
        sctypeDict setbufsize seterr seterrcall show_runtime spacing str_ strings test timedelta64
        top_k typecodes unstack vecdot vecmat void
    """),
    "numpy.linalg": names(
        "diagonal matrix_norm multi_dot outer svdvals test trace vecdot vector_norm"
    ),
    "numpy.fft": names("test"),
    "numpy.random": names("""
        MT19937 PCG64 PCG64DXSM Philox SFC64 SeedSequence bit_generator get_bit_generator get_state
        mtrand set_bit_generator set_state test
    """),
    "ndarray": names("ctypes getfield resize setfield setflags to_device"),
    "Generator": names("""
        bit_generator bytes choice gumbel laplace logistic lognormal multinomial
        multivariate_hypergeometric multivariate_normal negative_binomial noncentral_chisquare
        noncentral_f normal pareto permutation permuted rayleigh shuffle spawn standard_cauchy
        standard_t triangular vonmises wald weibull zipf
    """),
    "RandomState": names("bytes get_state multinomial random random_integers set_state"),
}

# CuPy's functions that convert a list or a host array. The others want a GPU array first.
CONVERTS = names("""
    allclose append around asarray_chkfinite atleast_1d atleast_2d atleast_3d average
    broadcast_arrays cross diag diff dstack gradient hstack imag isclose iscomplex isreal ix_ real
    require resize round row_stack tile tril triu unwrap vander vstack
""")
# These read only the shape or the dtype of a host array.
INSPECTS = names("""
    can_cast common_type empty_like full_like iscomplexobj isrealobj isscalar iterable
    min_scalar_type ndim ones_like result_type shape zeros_like
""")
# For these, a first argument that is a list or a tuple is no array.
TAKES_SEQUENCE = names("""
    broadcast_shapes empty fromfunction fromiter full genfromtxt indices linspace loadtxt logspace
    mintypecode ones zeros
""")
# NumPy takes plain numbers for all the arrays of these, and CuPy does not.
REFUSES_NUMBERS = names("""
    all amax amin any argmax argmin argsort argwhere array_equal array_equiv ascontiguousarray
    asfortranarray broadcast_to clip convolve copy corrcoef count_nonzero cov cumprod cumsum
    cumulative_prod cumulative_sum dot ediff1d empty_like extract flatnonzero flip full_like
    histogram inner intersect1d isin matrix_rank max may_share_memory mean median meshgrid min
    nanargmax nanargmin nancumprod nancumsum nanmax nanmean nanmedian nanmin nanprod nanstd nansum
    nanvar norm ones_like outer packbits pad permute_dims poly prod ptp ravel real_if_close repeat
    roll roots setdiff1d setxor1d shares_memory size squeeze std sum tensorsolve transpose
    trim_zeros union1d unique unique_all unique_counts unique_inverse unique_values var vdot where
    zeros_like
""")
# The functions of `cupy.testing` that copy their arguments to the host and ask NumPy's.
ASSERTIONS = names("""
    assert_allclose assert_array_almost_equal assert_array_almost_equal_nulp assert_array_equal
    assert_array_less assert_array_max_ulp
""")
