"""What `cupyx.scipy` 14.3 shares with SciPy. A test compares this with the installed CuPy."""

from .cupy_differences import names

# The names that both have, by SciPy's module.
HAS = {
    "scipy": names(""),
    "scipy.fft": names("""
        dct dctn dst dstn fft fft2 fftfreq fftn fftshift fht hfft hfft2 hfftn idct idctn idst idstn
        ifft ifft2 ifftn ifftshift ifht ihfft ihfft2 ihfftn irfft irfft2 irfftn next_fast_len rfft
        rfft2 rfftfreq rfftn
    """),
    "scipy.fftpack": names("fft fft2 fftn ifft ifft2 ifftn irfft rfft"),
    "scipy.interpolate": names("""
        Akima1DInterpolator BPoly BSpline BarycentricInterpolator CloughTocher2DInterpolator
        CubicHermiteSpline CubicSpline InterpolatedUnivariateSpline KroghInterpolator
        LSQUnivariateSpline LinearNDInterpolator NdBSpline NdPPoly NearestNDInterpolator PPoly
        PchipInterpolator RBFInterpolator RegularGridInterpolator UnivariateSpline
        barycentric_interpolate interp1d interpn krogh_interpolate make_interp_spline
        make_lsq_spline pchip_interpolate splantider splder
    """),
    "scipy.linalg": names("""
        bandwidth block_diag circulant companion convolution_matrix dft expm fiedler
        fiedler_companion hadamard hankel helmert hilbert khatri_rao leslie lu lu_factor lu_solve
        solve_triangular toeplitz
    """),
    "scipy.ndimage": names("""
        affine_transform binary_closing binary_dilation binary_erosion binary_fill_holes
        binary_hit_or_miss binary_opening binary_propagation black_tophat center_of_mass convolve
        convolve1d correlate correlate1d distance_transform_edt extrema find_objects
        fourier_ellipsoid fourier_gaussian fourier_shift fourier_uniform gaussian_filter
        gaussian_filter1d gaussian_gradient_magnitude gaussian_laplace generate_binary_structure
        generic_filter generic_filter1d generic_gradient_magnitude generic_laplace grey_closing
        grey_dilation grey_erosion grey_opening histogram iterate_structure label
        labeled_comprehension laplace map_coordinates maximum maximum_filter maximum_filter1d
        maximum_position mean median median_filter minimum minimum_filter minimum_filter1d
        minimum_position morphological_gradient morphological_laplace percentile_filter prewitt
        rank_filter rotate shift sobel spline_filter spline_filter1d standard_deviation sum
        sum_labels uniform_filter uniform_filter1d value_indices variance white_tophat zoom
    """),
    "scipy.signal": names("""
        BadCoefficients CZT StateSpace TransferFunction ZerosPolesGain ZoomFFT abcd_normalize
        argrelextrema argrelmax argrelmin band_stop_obj bilinear bilinear_zpk bode buttap butter
        buttord cheb1ap cheb1ord cheb2ap cheb2ord cheby1 cheby2 check_COLA check_NOLA chirp
        choose_conv_method coherence cont2discrete convolve convolve2d correlate correlate2d
        correlation_lags csd cspline1d cspline1d_eval cspline2d czt czt_points dbode decimate
        deconvolve detrend dfreqresp dimpulse dlsim dlti dstep ellip ellipap ellipord fftconvolve
        filtfilt find_peaks findfreqs firls firwin firwin2 freqresp freqs freqs_zpk freqz freqz_sos
        freqz_zpk gammatone gauss_spline gausspulse get_window group_delay hilbert hilbert2 iircomb
        iirdesign iirfilter iirnotch iirpeak impulse invres invresz istft kaiser_atten kaiser_beta
        kaiserord lfilter lfilter_zi lfiltic lombscargle lp2bp lp2bp_zpk lp2bs lp2bs_zpk lp2hp
        lp2hp_zpk lp2lp lp2lp_zpk lsim lti max_len_seq medfilt medfilt2d minimum_phase normalize
        oaconvolve order_filter peak_prominences peak_widths periodogram place_poles qspline1d
        qspline1d_eval qspline2d resample resample_poly residue residuez savgol_coeffs savgol_filter
        sawtooth sepfir2d sos2tf sos2zpk sosfilt sosfilt_zi sosfiltfilt sosfreqz spectrogram
        spline_filter square ss2tf ss2zpk step stft sweep_poly symiirorder1 symiirorder2 tf2sos
        tf2ss tf2zpk unique_roots unit_impulse upfirdn vectorstrength welch wiener zoom_fft zpk2sos
        zpk2ss zpk2tf
    """),
    "scipy.signal.windows": names("""
        barthann bartlett blackman blackmanharris bohman boxcar chebwin cosine exponential flattop
        gaussian general_cosine general_gaussian general_hamming get_window hamming hann kaiser
        kaiser_bessel_derived lanczos nuttall parzen taylor triang tukey
    """),
    "scipy.sparse": names("""
        SparseEfficiencyWarning SparseWarning block_array block_diag bmat coo_array coo_matrix
        csc_array csc_matrix csr_array csr_matrix dia_array dia_matrix diags diags_array eye
        eye_array find get_index_dtype hstack identity issparse isspmatrix isspmatrix_coo
        isspmatrix_csc isspmatrix_csr isspmatrix_dia kron kronsum matrix_transpose permute_dims rand
        random random_array safely_cast_index_arrays sparray spdiags spmatrix swapaxes tril triu
        vstack
    """),
    "scipy.sparse.csgraph": names("connected_components"),
    "scipy.sparse.linalg": names("""
        LinearOperator SuperLU aslinearoperator bicgstab cg cgs eigsh factorized gmres lobpcg lsmr
        lsqr matrix_power minres norm spilu splu spsolve spsolve_triangular svds
    """),
    "scipy.spatial": names("Delaunay KDTree distance_matrix"),
    "scipy.spatial.distance": names("""
        canberra cdist chebyshev cityblock correlation cosine euclidean hamming jensenshannon
        minkowski pdist russellrao sqeuclidean
    """),
    "scipy.special": names("""
        agm bdtr bdtrc bdtri beta betainc betaincinv betaln binom boxcox boxcox1p cbrt chdtr chdtrc
        chdtri cosdg cosm1 cotdg dawsn digamma ellipeinc ellipj ellipk ellipkinc ellipkm1 entr erf
        erfc erfcinv erfcx erfi erfinv exp1 exp10 exp2 expi expit expm1 expn exprel fdtr fdtrc fdtri
        gamma gammainc gammaincc gammainccinv gammaincinv gammaln gammasgn gdtr gdtrc huber
        i0 i0e i1 i1e inv_boxcox inv_boxcox1p j0 j1 k0 k0e k1 k1e kl_div lambertw log1p log_expit
        log_ndtr log_softmax loggamma logit logsumexp lpmv multigammaln nbdtr nbdtrc nbdtri ndtr
        ndtri ndtri_exp owens_t pdtr pdtrc pdtri poch polygamma pseudo_huber psi radian rel_entr
        rgamma round shichi sici sinc sindg softmax sph_harm_y spherical_yn tandg tklmbda
        voigt_profile wofz wright_bessel xlog1py xlogy y0 y1 yn zeta zetac
    """),
    "scipy.stats": names("boxcox_llf entropy trim_mean zmap zscore"),
}
# In these modules, a function's first argument is never a list.
TAKE_ARRAYS = names("scipy.fft scipy.fftpack scipy.ndimage scipy.stats")

SPARSE_DTYPES = "?fdFD"
_ALL_LACK = names("check_format nanmax nanmin resize tobsr todia todok tolil")
# CuPy's sparse formats, and the attributes of SciPy's that each lacks.
SPARSE_LACKS = {
    "coo": _ALL_LACK | names("argmax argmin max min tensordot"),
    "csc": _ALL_LACK,
    "csr": _ALL_LACK,
    "dia": _ALL_LACK,
}
