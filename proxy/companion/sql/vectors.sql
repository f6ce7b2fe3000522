-- What the vector types share. Helpers live in pg_catalog, where clients do not list them.

CREATE FUNCTION pg_catalog.pgmilvus_require(holds bool, state text, problem text) RETURNS bool
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF holds IS NOT TRUE THEN
        RAISE USING ERRCODE = state, MESSAGE = problem;
    END IF;
    RETURN true;
END $$;

CREATE FUNCTION pg_catalog.pgmilvus_check_finite(items real[], kind text) RETURNS bool
LANGUAGE sql IMMUTABLE
RETURN pgmilvus_require(NOT items && '{NaN}', '22000', 'NaN not allowed in ' || kind)
    AND pgmilvus_require(NOT items && '{Infinity,-Infinity}', '22000',
        'infinite value not allowed in ' || kind);

CREATE FUNCTION pg_catalog.pgmilvus_same_size(a int, b int, kind text) RETURNS bool
LANGUAGE sql IMMUTABLE
RETURN a = b OR pgmilvus_require(a = b, '22000',
    'different ' || kind || ' dimensions ' || a::text || ' and ' || b::text);

-- pgvector computes in single precision, where a number overflows or vanishes without an error.
CREATE FUNCTION pg_catalog.pgmilvus_single(x float8) RETURNS float8
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN abs(x) >= 2 ^ 128::float8 - 2 ^ 103::float8 THEN x * 'Infinity'
    WHEN abs(x) > 2 ^ -150::float8 THEN x::real ELSE 0 END;

CREATE FUNCTION pg_catalog.pgmilvus_cosine(product float8, squares float8) RETURNS float8
LANGUAGE sql IMMUTABLE STRICT
RETURN CASE WHEN 'NaN' IN (product, squares) OR product = 0 AND squares = 0 THEN 'NaN'
    WHEN squares = 0 THEN 1 - sign(product)
    WHEN abs(product) = 'Infinity' AND squares = 'Infinity' THEN 'NaN'
    ELSE 1 - greatest(-1, least(1, product / sqrt(squares))) END;

-- How each dense type rounds and packs its elements.

CREATE FUNCTION pg_catalog.pgmilvus_round_vector(real[]) RETURNS real[]
LANGUAGE sql IMMUTABLE RETURN $1;

CREATE FUNCTION pg_catalog.pgmilvus_pack_vector(real) RETURNS bytea
LANGUAGE sql IMMUTABLE RETURN float4send($1);

CREATE FUNCTION pg_catalog.pgmilvus_half_exponent(x real) RETURNS float8
LANGUAGE sql IMMUTABLE RETURN greatest(floor(ln(abs(x) + 1e-30::float8) / ln(2::float8)), -14);

CREATE FUNCTION pg_catalog.pgmilvus_round_halfvec(real[]) RETURNS real[]
LANGUAGE sql IMMUTABLE STRICT
RETURN ARRAY(
    SELECT (round(x / step) * step)::real
    FROM unnest($1) x, LATERAL (SELECT 2 ^ (pgmilvus_half_exponent(x) - 10) AS step) steps
    WHERE abs(x) < 65520
        OR pgmilvus_require(x = 0, '22003', format('"%s" is out of range for type halfvec', x)));

CREATE FUNCTION pg_catalog.pgmilvus_pack_halfvec(x real) RETURNS bytea
LANGUAGE sql IMMUTABLE
RETURN substr(int4send((get_byte(float4send(x), 0) & 128) * 256 + (
    (pgmilvus_half_exponent(x) + 14) * 1024 + abs(x) / 2 ^ (pgmilvus_half_exponent(x) - 10))::int), 3);

-- Binary vectors are PostgreSQL's own bit strings.

CREATE FUNCTION pg_catalog.pgmilvus_same_length(a bit, b bit) RETURNS bool
LANGUAGE sql IMMUTABLE
RETURN length(a) = length(b) OR pgmilvus_require(length(a) = length(b), '22000',
    'different bit lengths ' || length(a)::text || ' and ' || length(b)::text);

CREATE FUNCTION public.hamming_distance(a bit, b bit) RETURNS float8
LANGUAGE sql IMMUTABLE STRICT RETURN CASE WHEN pgmilvus_same_length(a, b) THEN bit_count(a # b) END;

CREATE FUNCTION public.jaccard_distance(a bit, b bit) RETURNS float8
LANGUAGE sql IMMUTABLE STRICT
RETURN CASE WHEN pgmilvus_same_length(a, b) THEN
    1 - bit_count(a & b)::float8 / greatest(bit_count(a | b), 1) END;

CREATE OPERATOR public.<~> (LEFTARG = bit, RIGHTARG = bit, FUNCTION = hamming_distance);

CREATE OPERATOR public.<%> (LEFTARG = bit, RIGHTARG = bit, FUNCTION = jaccard_distance);
