#!/usr/bin/env bash
# TRANCE in two stages: trance_sft.sh into OUT/sft, then trance.sh from that model into OUT/grpo.
#
#   launch/trance_two_stage.sh [--output_dir OUT] [flags for both] [--sft flags] [--grpo flags]
#
# A first stage that has finished is not run again, unless it is given --overwrite_output_dir.
set -euo pipefail
launch=$(dirname "${BASH_SOURCE[0]}")

out=runs/trance_two_stage stage=both both=() sft=() grpo=()
while (($#)); do
    case $stage:$1 in
        *:--sft | *:--grpo) stage=${1#--} ;;
        *:--output[_-]dir) out=${2:?--output_dir needs a folder} && shift ;;
        *:--output[_-]dir=*) out=${1#*=} ;;
        both:*) both+=("$1") ;;
        sft:*) sft+=("$1") ;;
        grpo:*) grpo+=("$1") ;;
    esac
    shift
done

first=("${both[@]}" "${sft[@]}" --output_dir "$out/sft")
overwrite=' --overwrite[_-]output[_-]dir([= ][Tt]rue | --)'
if [[ -e $out/sft/finished && ! " ${first[*]}" =~ $overwrite ]]; then
    echo "The first stage has finished already: using $out/sft." >&2
else
    rm -f "$out/sft/finished"
    "$launch/trance_sft.sh" "${first[@]}"
    touch "$out/sft/finished"
fi
exec "$launch/trance.sh" "${both[@]}" --model_name_or_path "$out/sft" "${grpo[@]}" --output_dir "$out/grpo"
