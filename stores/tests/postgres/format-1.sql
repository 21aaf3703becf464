CREATE TABLE "steadfast_dedup" (
    key uuid PRIMARY KEY,
    token bigint NOT NULL,
    expires timestamptz NOT NULL,
    done boolean NOT NULL,
    result bytea
);
CREATE INDEX ON "steadfast_dedup" (expires);
COMMENT ON TABLE "steadfast_dedup" IS 'Steadfast dedup records, format 1';

INSERT INTO steadfast_dedup VALUES
    ('00000000-0000-0000-0000-000000000001', 7, '2999-01-01 00:00Z', true, '\x00ff'),
    ('00000000-0000-0000-0000-000000000002', 7, '2999-01-01 00:00Z', true, NULL),
    ('00000000-0000-0000-0000-000000000003', -1, '2999-01-01 00:00Z', false, NULL),
    ('00000000-0000-0000-0000-000000000004', 7, '2001-01-01 00:00Z', true, NULL),
    ('00000000-0000-0000-0000-000000000005', 7, '-infinity', false, NULL);
