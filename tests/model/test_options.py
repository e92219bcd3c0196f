"""Everything that names a job option agrees with the one table."""

import pytest
from msgspec import structs

import gflow
from gflow.daemon.api.schemas.job_forms import JobForm
from gflow.daemon.api.schemas.request_forms import JobRequest, Patch
from gflow.library.options import JobChanges
from gflow.model.job import Spec
from gflow.model.options import OPTIONS, PLAIN, UPDATABLE


def test_each_plain_option_is_in_the_spec_with_its_default():
    defaults = {field.name: field.default for field in structs.fields(Spec)}
    assert {option.spec: option.default for option in PLAIN} == {option.spec: defaults[option.spec] for option in PLAIN}


@pytest.mark.parametrize("option", OPTIONS.values(), ids=OPTIONS)
def test_the_daemons_forms_have_the_field(option):
    assert option.field in JobRequest.__struct_fields__
    assert (option.field in Patch.__struct_fields__) == option.can_update
    assert option.field in JobForm.__struct_fields__ or not option.label


def test_type_checkers_see_the_same_keywords():
    assert gflow.JobOptions.__annotations__.keys() == {*OPTIONS, "cwd", "env"}
    assert JobChanges.__annotations__.keys() == UPDATABLE.keys()
