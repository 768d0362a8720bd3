from fractions import Fraction

import pytest

from workbench.replies import answers


def calling(*calls):
    functions = [{"type": "function", "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    return {"role": "assistant", "tool_calls": functions}


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("48/2 = <<48/2=24>>24\n#### 1,072", "1072"),
        ("So \\boxed{-3.5}, in 2 steps.", "-3.5"),
        ("#### Step 1\nShe has $18.00.", "18"),
        ("It is 10-4", "4"),
        ("A loss of -$5.", "-5"),
        ("It is −2", "-2"),
        ("Primes: 2,3,5", "5"),
        ("About .5", "0.5"),
        ("<think>It is 4.</think>No idea.", None),
        (72, "72"),
        (0.00001, "1/100000"),
        ("Half: 1/2", "0.5"),
        ("So \\boxed{-\\dfrac{3}{4}}, in 2 steps.", "-3/4"),
        ("It is $\\frac{-7}{4}$", "-7/4"),
        ("It is 1/0", None),
        ("#### 1. Add 3 and 4. #### 2. Multiply by 6. So the answer is 42.", "42"),
        ("#### 1) Add\n3 + 4 = 7\n#### 2.1 Multiply\nSo the answer is 42.", "42"),
        ("##### 3\nIt is 42.", "42"),
        ("#### 1. Add\n3 + 4 = 7\n#### 42\nThat took 2 steps.", "42"),
        ("#### 42 apples in 3 boxes", "42"),
        ("#### 1.5", "1.5"),
        ("12 km/h, 3 eggs", "3"),
    ],
)
def test_final_number(text, number):
    assert answers.final_number(text) == (number and Fraction(number))


def test_a_number_is_the_answer_only_at_the_end_or_where_it_is_marked():
    assert all(map(answers.ends_in_number, ["#### 7\nDone, at last.", "It is **7**.", "She has 7 apples.", "7%", 7]))
    assert not any(map(answers.ends_in_number, ["In 1969 they went there.", "Use sha256", "f(x[0])", ""]))


def test_two_replies_without_a_number_do_not_agree():
    assert not answers.same_final_number("None.", "None.")
    assert answers.same_final_number("So 72.0 clips.", [{"role": "assistant", "content": "#### 72"}])


def test_exact_match_ignores_only_spaces_and_reasoning():
    assert answers.exact_match("<think>Hm.</think> Paris,\nFrance ", {"role": "assistant", "content": "Paris, France"})
    assert not answers.exact_match("paris", "Paris")
    assert not answers.exact_match("", calling(("find", {})))


def test_valid_json():
    assert answers.valid_json('<think>Hm.</think>{"a": [1]}')
    assert not any(map(answers.valid_json, ["42", '{"a": NaN}', 'Here: {"a": 1}', ""]))
    schema = {"type": "object", "required": ["a"]}
    assert answers.valid_json('{"a": 1}', schema)
    assert not answers.valid_json('{"b": 1}', schema)


def test_tool_calls_are_compared_by_meaning():
    reply = '<tool_call>{"name": "b"}</tool_call><tool_call>{"name": "a", "arguments": {"y": 2.0, "x": 1}}</tool_call>'
    assert answers.same_tool_calls(reply, calling(("a", '{"x": 1, "y": 2}'), ("b", {})))
    other = calling(("a", {"x": True, "y": 2}), ("b", {}))
    assert answers.same_tool_names(reply, other)
    assert not answers.same_tool_calls(reply, other)
    assert not answers.same_tool_names(reply, calling(("a", {})))
