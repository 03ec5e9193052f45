-- What operators have done. No role that we grant may change or delete a row.
CREATE TABLE postrider.actions (
    seq     bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    done_at bigint NOT NULL,
    actor   text NOT NULL,
    verb    text NOT NULL,
    target  text NOT NULL,
    reason  text NOT NULL,
    count   bigint NOT NULL
);
